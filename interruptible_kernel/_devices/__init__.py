"""Accelerators of any make. While a run is live, only its training thread may call what touches one."""
