# Sourced by the other scripts. `prepare FOLDER PIP_ARGUMENTS...` makes or updates a virtual environment.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prepare() {
  local folder=$1 stamp
  shift
  stamp=$(cat pyproject.toml scripts/*.txt <(echo "$PWD $*") | cksum)
  [ "$(cat "$folder/.prepared" 2>/dev/null)" = "$stamp" ] && return
  echo "Setting up $folder ..."
  [ -d "$folder" ] || "${PYTHON:-python3}" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" 2> >(grep -v '^WARNING: Location' >&2)
  echo "$stamp" > "$folder/.prepared"
}

prepare_newest() { prepare .venv -c scripts/newest.txt -e '.[demo,test,dev]'; }
