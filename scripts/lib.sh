# Shared by the scripts here. Goes to the checkout's root, and defines `environment`.
cd "$(dirname "$0")/.."

# environment NAME PIP_ARGUMENTS...: make .venvs/NAME, or bring it up to date.
environment() {
    local folder=.venvs/$1 wanted
    shift
    wanted=$(echo "$*"; cat pyproject.toml test/requirements/constraints.txt)
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Setting up $folder. This happens once." >&2
        "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/python" -m pip install --quiet -c test/requirements/constraints.txt "$@" >&2
        echo "$wanted" > "$folder/installed"
    fi
}
