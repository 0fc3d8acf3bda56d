#!/usr/bin/env bash
# Stops a script that has no checkpoint code, resumes it, and compares it with an unbroken run.
set -euo pipefail
script=("$(dirname "$0")/plain.py" --out '{output_dir}')

exec 3>&1
typed() {
  printf '\n$ %s\n' "$*" >&3
  "$@"
}

typed guard exec --name stopped "${script[@]}" | while read -r line; do
  echo "$line"
  if [[ $line == epoch=2\ * ]]; then typed guard stop stopped >/dev/null 2>&1; fi
done || [[ $? == 143 ]]
typed guard resume stopped
typed guard exec --name unbroken "${script[@]}"
typed guard diff stopped unbroken
