"""librds, installed under a prefix and used through pkg-config."""

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from support import BUILT, ROOT, WithDaemon, run

SOURCE = ROOT / "bindings/c"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


class Librds(WithDaemon):
    @classmethod
    def setUpClass(cls):
        cls.prefix = Path(tempfile.mkdtemp(prefix="a prefix "))
        cls.addClassCleanup(shutil.rmtree, cls.prefix)
        run(SOURCE / "install", cls.prefix, BUILT)

    def build(self, source, static=False):
        search = os.environ | {"PKG_CONFIG_PATH": str(self.prefix / "lib/pkgconfig")}
        asked = ["--cflags", "--libs", *["--static"] * static]
        flags = shlex.split(run("pkg-config", *asked, "rds", env=search))
        flags.append("-static" if static else f"-Wl,-rpath,{self.prefix}/lib")
        program = self.directory / "program"
        run("cc", *STRICT, "-pthread", SOURCE / source, *flags, "-o", program)
        return program

    def test_the_header_is_what_the_source_gives(self):
        # Versions of cbindgen differ in their spaces.
        self.assertEqual(
            (SOURCE / "include/rds.h").read_text().split(),
            run(SOURCE / "generate-header").split(),
            "in bindings/c, run: ./generate-header >include/rds.h",
        )

    def test_the_header_is_c99_and_cpp(self):
        for language in (["-xc", "-std=c99"], ["-xc++", "-std=c++11"]):
            run("cc", *STRICT, *language, "-fsyntax-only", self.prefix / "include/rds.h")

    def test_the_library_exports_what_the_header_declares_and_no_more(self):
        header = (self.prefix / "include/rds.h").read_text()
        exported = run("nm", "-D", "--defined-only", "-j", self.prefix / "lib/librds.so").split()
        self.assertCountEqual(exported, re.findall(r"^\w.*?\b(rds_\w+)\(", header, re.MULTILINE))

    def test_a_program_sends_through_the_shared_library(self):
        program = self.build("examples/hello.c")
        self.assertIn("[librds.so.0]", run("readelf", "-d", program))
        self.assertIn(f"hello from {self.host}:", run(program))

    def test_a_program_sends_through_the_static_library(self):
        program = self.build("examples/hello.c", static=True)
        self.assertNotIn("librds", run("readelf", "-d", program))
        self.assertIn(f"hello from {self.host}:", run(program))

    def test_the_calls_do_what_the_header_says(self):
        run(self.build("tests/behaviour.c"), cwd=self.directory)
