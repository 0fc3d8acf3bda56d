"""Taking a suggested command from guard's output, and running it as a person would."""

import re
import shlex


def suggested(output, after):
    """The words after `guard` of the one command that follows the text `after`."""
    [line] = re.findall(rf"{re.escape(after)}\s*guard (.*)", output)
    return shlex.split(line, comments=True)
