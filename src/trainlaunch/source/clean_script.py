"""This program prints a shell script as plain UTF-8 with LF line ends, for `eval` to run."""

import re
import sys

if __name__ == "__main__":
    with open(sys.argv[1], encoding=sys.argv[2], errors="surrogateescape") as file:
        text = file.read()
    # Under -c, bash leaves BASH_SOURCE empty. $0 has the value that the script expects there.
    text = re.sub(r"(\$\{?)BASH_SOURCE\b(?:\[0\]|(?!\[))", r"\g<1>0", text)
    sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
