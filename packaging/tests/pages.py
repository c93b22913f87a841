"""The commands in a page's shell blocks, for a test to run in their order."""

import re
import shlex
import unittest

from hosts import ROOT, Host

# Any other block counts as shell, so that none is passed over for want of a label.
NOT_SHELL = {"rust", "text", "toml", "yaml"}


def commands(markdown: str) -> list[str]:
    """Each line is one, together with its continuations and its here-document."""
    command = r"^ *([^#\s].*<<'?(\w+)'?\n(?:.*\n)*?\2$|[^#\s](?:.*\\\n)*.*)"
    return [
        re.sub(r" +# .*\Z", "", found[1])
        for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```$", markdown, re.M | re.S)
        if language not in NOT_SHELL
        for found in re.finditer(command, block, re.M)
    ]


class Page:
    def __init__(self, test: unittest.TestCase, path: str) -> None:
        self.test = test
        self.path = path
        self.left = commands((ROOT / path).read_text())

    def next(self, about: str) -> str:
        """The next command as the page has it, which must contain `about`."""
        self.test.assertTrue(self.left, f"{self.path} ends before `{about}`")
        self.test.assertIn(about, self.left[0], f"{self.path} has changed, so its test must too")
        return self.left.pop(0)

    def is_run_by(self, script: str, about: str) -> None:
        """For the next command, which takes minutes, and which CI runs anyway."""
        self.test.assertRegex(
            (ROOT / script).read_text(), rf"(?m)^[^#\n]*{re.escape(self.next(about))}( |\)|$)"
        )

    def assert_all_run(self) -> None:
        self.test.assertEqual(self.left, [], f"no test runs these commands of {self.path}")


def look_at_top(host: Host, command: str, expected: str, user: str = "root") -> None:
    """Runs `command` on a terminal until it shows what is expected, and presses q."""
    on_terminal = shlex.quote(f"stty cols 80 rows 24; {command}")
    top = host.start(f"script --quiet --return --command {on_terminal} /dev/null", user)
    top.wait_for(expected).type("q")
    top.finish()
