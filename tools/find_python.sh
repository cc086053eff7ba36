#!/bin/sh
# find_python.sh 3.14 prints the path of a Python 3.14: one on the PATH, or else one that uv finds or downloads.
version=$1
report="import os, sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(os.path.realpath(sys.executable))"

for python in "python$version" python3 python; do
    PYENV_VERSION=$version "$python" -c "$report" 2>/dev/null && exit
done

if ! uv=$(command -v uv); then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    uv=$scratch/bin/uv
    { python3 -m venv "$scratch" && "$scratch/bin/pip" install --quiet uv; } >/dev/null 2>&1
fi
if [ -x "$uv" ]; then
    "$uv" run --quiet --no-project --python "$version" python -c "$report" && exit
fi

echo "Python $version is needed. Get it from python.org or with 'uv python install $version', then try again." >&2
exit 1
