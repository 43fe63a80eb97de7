# Sourced by the other scripts. Makes the environments in which they run.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Only the modules that are imported get compiled, and only once. The tests start hundreds of processes.
unset PYTHONDONTWRITEBYTECODE

# from_conda_forge FOLDER PACKAGES...
from_conda_forge() {
  [ -d "$1/conda-meta" ] || micromamba create --quiet --yes --override-channels -c conda-forge -p "$PWD/$1" "${@:2}"
}

# prepare FOLDER PIP_ARGUMENTS... makes or updates an environment.
prepare() {
  local folder=$1 stamp
  shift
  stamp=$(cat pyproject.toml scripts/*.txt <(echo "$PWD $*") | cksum)
  [ "$(cat "$folder/.prepared" 2>/dev/null)" = "$stamp" ] && return
  echo "Setting up $folder ..."
  [ -d "$folder" ] || "${PYTHON:-python3}" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check --root-user-action=ignore "$@" \
    2> >(grep -v '^WARNING: Location' >&2)
  echo "$stamp" > "$folder/.prepared"
}

prepare_newest() { prepare .venv -c scripts/newest.txt -e '.[demo,test,dev]'; }
prepare_oldest() { prepare .venv-oldest -c scripts/oldest.txt -e '.[test]'; }
prepare_frameworks() { prepare .venv-frameworks -c scripts/frameworks.txt -e '.[test,frameworks]'; }

# For the newer Pythons, torch comes from conda-forge too: its build for the CPU is a tenth of PyPI's size.
prepare_colab() {
  from_conda_forge .venv-colab python=3.13 'pytorch=2.10=cpu_generic*' pip
  prepare .venv-colab -c scripts/colab.txt -e '.[test]'
}

prepare_python314() {
  from_conda_forge .venv-python314 python=3.14 'pytorch=*=cpu_generic*' pip
  prepare .venv-python314 -e '.[test]'
}
