"""`weightctl run --warm`: a warm start does what a cold one does, and is cold where it might not.

Most tests use `heavy`, a small installed library that stands for torch. It notes the process that
has imported it, so a program can tell that its start was warm.
"""

import contextlib
import json
import os
import pty
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import urllib.request
from pathlib import Path

import psutil
import pytest

import programs
from processes import eventually

WEIGHTCTL = str(Path(sys.executable).with_name("weightctl"))

HEAVY = """
import atexit, logging, os, random, sys, warnings
from time import sleep
importer = os.readlink("/proc/self")
pid, generator = os.getpid(), random.Random()
setting = os.environ.get("HEAVY_SETTING")
options = {name: value for name, value in os.environ.items() if name.startswith("HEAVY_OPTION_")}
with open(os.path.join(os.path.dirname(__file__), "heavy.txt")) as file:
    text = file.read() + "!" * os.path.exists("loud")
try:
    import extra
except ImportError:
    extra = None
os.environ["HEAVY_IS_THERE"] = "yes"
print("heavy says hello", file=sys.stderr)
warnings.warn("heavy is old", FutureWarning)
warnings.filterwarnings("ignore", "heavy's own")
logger = logging.getLogger("heavy")
logger.addHandler(logging.StreamHandler())
logger.warning("heavy logs")
atexit.register(print, "heavy says goodbye", file=sys.stderr)

def note():
    with open(os.path.join(os.path.dirname(__file__), "../program/starts"), "a") as starts:
        print("cold" if importer == os.readlink("/proc/self") else "warm", file=starts)
"""


class Place:
    """A folder with a program, an installed library, and the parents that its starts make."""

    def __init__(self, folder):
        self.folder, self.libraries = folder / "program", folder / "site-packages"
        self.folder.mkdir()
        self.libraries.mkdir()
        (self.libraries / "heavy.py").write_text(HEAVY)
        (self.libraries / "heavy.txt").write_text("one")
        self.environment = os.environ | {"PYTHONPATH": str(self.libraries)}
        self.environment |= {"PYTHONDONTWRITEBYTECODE": "1", "WEIGHTHOST_WARM_IDLE": "120"}
        self.environment.pop("PYTHONUNBUFFERED", None)
        self.command = [sys.executable, "app.py"]
        # In pytest's own group, a program's end could send SIGHUP to another test's stopped daemon.
        self._leader = subprocess.Popen(["sleep", "900"], process_group=0)
        self._started = [self._leader]
        # So that no wait for a command, or for its output, lasts for ever.
        self._limit = threading.Timer(240, lambda: [each.kill() for each in self._started])
        self._limit.start()

    def write(self, code, before=""):
        parts = before, "import heavy, json, os, signal, sys, time\nheavy.note()", code
        (self.folder / "app.py").write_text("\n".join(map(textwrap.dedent, parts)))

    def line(self, *arguments, warm=True, options=()):
        return [WEIGHTCTL, "run", *["--warm"] * warm, *options, "--", *self.command, *arguments]

    def start(self, *arguments, warm=True, options=(), env=None, **more):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if not more.get("start_new_session"):
            more.setdefault("process_group", self._leader.pid)
        process = subprocess.Popen(
            self.line(*arguments, warm=warm, options=options),
            **{"cwd": self.folder, "text": True, **pipes, **more},
            env=self.environment | (env or {}),
        )
        self._started.append(process)
        return process

    def run(self, *arguments, input="", **more):
        process = self.start(*arguments, **more)
        output = process.communicate(input, timeout=200)
        return process.returncode, *output

    @property
    def starts(self):
        return (self.folder / "starts").read_text().split()

    @property
    def last(self):
        return self.starts[-1]

    def compare(self, *arguments, then="warm", **more):
        """Check that the next start under --warm is as `then` says, and equals one without."""
        expected = self.run(*arguments, warm=False, **more)
        for found, wanted in zip(self.run(*arguments, **more), expected, strict=True):
            assert found == wanted
        assert self.last == then
        return expected

    def goes_cold_once(self, *arguments, **more):
        self.compare(*arguments, then="cold", **more)
        return self.compare(*arguments, **more)

    def stays_cold(self, *arguments, **more):
        self.compare(*arguments, then="cold", **more)
        return self.compare(*arguments, then="cold", **more)

    def parents(self):
        """With the keepers of the programs that run. Only this test's have this folder."""
        everyone = psutil.process_iter(["name", "cwd", "status"])
        wanted = {"name": "weighthost-warm", "cwd": str(self.folder)}.items()
        return [p for p in everyone if wanted <= p.info.items() and p.info["status"] != "zombie"]

    def close(self):
        self._limit.cancel()
        for process in self._started:
            with process:
                process.kill()
        while parents := self.parents():
            for parent in parents:
                with contextlib.suppress(psutil.NoSuchProcess):
                    parent.kill()


@pytest.fixture(autouse=True)
def heeded_signals():
    """A shell's background job ignores these, and its commands would inherit that."""
    numbers = signal.SIGINT, signal.SIGQUIT
    before = [signal.signal(each, signal.default_int_handler) for each in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


@pytest.fixture
def cgroup():
    """A new cgroup within this process's own."""
    own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    made = Path("/sys/fs/cgroup", own, f"weighthost-test-{os.getpid()}")
    if not os.access(made.parent / "cgroup.procs", os.W_OK):
        pytest.skip("needs the right to make a cgroup")
    made.mkdir()
    yield made
    (made / "cgroup.kill").write_text("1")
    eventually(lambda: not (made / "cgroup.procs").read_text())
    made.rmdir()


@pytest.fixture
def place(tmp_path):
    with contextlib.closing(Place(tmp_path)) as made:
        yield made


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_a_warm_program_has_all_that_the_command_was_given(place, tmp_path):
    code = """
        import atexit, resource, threading, traceback, warnings
        atexit.register(print, "at exit, and not flushed", end="")
        main = sys.modules["__main__"]
        print(sys.argv, sys.orig_argv, sys.path, sys.flags, __name__, sorted(vars(main)), __file__)
        print(len(traceback.extract_stack()), threading.active_count(), heavy.pid == os.getpid())
        del os.environ["WEIGHTHOST_RUN"]
        print(dict(os.environ), os.getcwd(), os.umask(0), os.nice(0), os.sched_getaffinity(0))
        print(open("/proc/self/cmdline").read(), open("/proc/self/comm").read())
        print(b"TOKEN=first" in open("/proc/self/environ", "rb").read())
        print(resource.getrlimit(resource.RLIMIT_NOFILE), signal.pthread_sigmask(0, []))
        print([signal.getsignal(each) for each in signal.valid_signals()], warnings.filters)
        print(os.listdir("/proc/self/fd"), os.getpgrp(), os.getsid(0), input())
        for each in (sys.stdin, sys.stdout, sys.stderr):
            print(each, each.buffer, each.line_buffering, each.seekable(), each.errors)
        for fd in sys.argv[2:]:
            print(os.pread(int(fd), 9, 0), os.get_inheritable(int(fd)))
        heavy.logger.warning("logged")
        try:
            os.wait()
        except ChildProcessError:
            import no_such_module
    """
    place.write(code)
    place.compare(then="cold", input="first", env={"TOKEN": "first"})

    def prepare():
        os.umask(0o71)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    with open(place.libraries / "heavy.txt") as file:
        given = {"input": "second", "env": {"OTHER": "\udcff"}, "pass_fds": [file.fileno()]}
        status, output, errors = place.compare(
            "a b", str(file.fileno()), **given, preexec_fn=prepare
        )
    assert status == 1 and output.endswith("not flushed") and "b'one' True" in output
    assert errors.startswith("heavy says hello") and "heavy is old" in errors

    (parent,) = eventually(lambda: len(place.parents()) == 1 and place.parents())
    assert not parent.environ()
    held = [os.readlink(each) for each in Path(f"/proc/{parent.pid}/fd").iterdir()]
    assert not [each for each in held if each.startswith("pipe")]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
        pytest.param(lambda: os.nice(1), marks=pytest.mark.slow),
        pytest.param(lambda: signal.signal(signal.SIGURG, signal.SIG_IGN), marks=pytest.mark.slow),
        pytest.param(lambda: os.chdir(".."), marks=pytest.mark.slow),
    ],
    ids=["limit", "nice", "ignored signal", "folder"],
)
def test_a_command_in_other_surroundings_gets_another_parent(place, prepare):
    code = """
        import resource
        print(resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0))
        print(signal.getsignal(signal.SIGURG), os.getcwd())
    """
    place.write(code)
    place.command = [sys.executable, str(place.folder / "app.py")]
    place.environment["WEIGHTHOST_WARM_IDLE"] = "10"
    assert place.run() != place.goes_cold_once(preexec_fn=prepare)


@pytest.mark.slow
def test_a_command_in_another_namespace_gets_another_parent(place):
    if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a namespace")
    place.write("print(os.uname().nodename)")
    place.goes_cold_once()
    inside = ["sh", "-c", 'hostname elsewhere; "$@"; "$@"', "sh"]
    place.command = ["unshare", "--uts", *inside, *place.command]
    assert place.run()[1] == "elsewhere\n" * 2
    assert place.starts[-2:] == ["cold", "warm"]


def test_a_command_in_another_cgroup_gets_another_parent(place, cgroup):
    place.write("print(open('/proc/self/cgroup').read())")
    place.goes_cold_once()
    _, output, _ = place.goes_cold_once(
        preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0")
    )
    assert cgroup.name in output


@pytest.mark.skipif(os.geteuid() != 0, reason="needs another user")
@pytest.mark.slow
def test_each_user_has_a_parent_of_their_own():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Place(Path(folder))) as place:
        place.write("print(os.getuid(), os.getgroups(), open('/proc/self/cmdline').read())")
        place.goes_cold_once()
        os.chmod(folder, 0o755)
        (place.folder / "starts").chmod(0o666)
        nobody = {"user": 65534, "group": 65534, "extra_groups": []}
        assert place.goes_cold_once(**nobody)[1].startswith("65534 []")


def test_a_program_has_no_secret_of_an_earlier_command_in_its_memory(place):
    code = """
        import ctypes, re
        for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open("/proc/self/maps").read()):
            memory = (ctypes.c_char * (int(end, 16) - int(start, 16))).from_address(int(start, 16))
            print(*set(re.findall(rb"(?<=secret)-\\d-", memory)))
    """
    place.write(code)
    for number, start in enumerate(("cold", "warm", "warm")):
        secret = f"{'x' * 40}secret-{number}-"
        output = place.run(secret, env={"TOKEN": secret})[1]
        assert (set(output.split()), place.last) == ({f"b'-{number}-'"}, start)


def test_a_library_keeps_the_variables_that_it_has_read(place):
    (place.libraries / "keeps.py").write_text("import os\nkept = os.environb[b'KEPT']")
    place.write("print(keeps.kept)", "import keeps")
    assert place.goes_cold_once(env={"KEPT": "here"})[1] == "b'here'\n"


@pytest.mark.slow
def test_native_code_keeps_the_variables_that_it_has_read(place):
    (place.libraries / "native.py").write_text(
        "import ctypes\ngetenv = ctypes.CDLL(None).getenv\ngetenv.restype = ctypes.c_void_p\n"
        "kept = getenv(b'KEPT')"
    )
    place.write("print(native.ctypes.string_at(native.kept))", "import native")
    assert place.goes_cold_once(env={"KEPT": "here"})[1] == "b'here'\n"


@pytest.mark.slow
def test_a_hash_seed_is_honoured(place):
    place.write("print(hash('text'))")
    assert len({place.goes_cold_once(env={"PYTHONHASHSEED": seed}) for seed in "12"}) == 2


@pytest.mark.slow
def test_modules_code_and_commands_start_warm_too(place):
    place.write("print(sys.argv, sys.path[0], __spec__ and __spec__.name, __debug__); sys.exit(7)")
    code = (place.folder / "app.py").read_text()
    (place.folder / "tool").write_text(f"#!{sys.executable}\n{code}")
    (place.folder / "tool").chmod(0o755)
    for place.command in (
        [sys.executable, "-O", "-m", "app"],
        [sys.executable, "-uc", code],
        ["./tool"],
        ["sh", "-c", f'{sys.executable} app.py "$@"; exit $?', "sh"],
    ):
        place.run()
        assert place.compare("--warm", "x")[0] == 7
    assert place.compare("x" * 120_000, "y" * 120_000, then="cold")[0] == 7
    place.command = [sys.executable, "-"]
    assert place.stays_cold(input=code)[0] == 7
    place.command = ["no-such-command"]
    assert place.run()[0] == 127
    assert "above 0" in place.run(options=["--sleep-after", "0"])[2]


def test_a_start_is_cold_if_what_an_import_has_read_differs(place):
    place.write(
        "print(heavy.setting, heavy.options, heavy.text, heavy.extra and heavy.extra.whose)"
    )
    place.run()
    place.compare(env={"NEVER_READ": "1"})
    place.goes_cold_once(env={"HEAVY_SETTING": "1"})
    place.goes_cold_once(env={"HEAVY_OPTION_A": "1"})
    place.compare(then="cold", env={"MALLOC_ARENA_MAX": "3"})  # Only native code reads this.
    place.compare()
    (place.libraries / "heavy.txt").write_text("two")
    assert "two" in place.goes_cold_once()[1]


@pytest.mark.slow
def test_a_start_is_cold_if_what_an_import_has_looked_for_differs(place):
    place.write("print(heavy.text, heavy.extra and heavy.extra.whose)")
    place.goes_cold_once()
    (place.folder / "loud").touch()
    assert "one!" in place.goes_cold_once()[1]
    (place.libraries / "heavy.py").write_text(HEAVY + "text = 'upgraded'")
    assert "upgraded" in place.goes_cold_once()[1]
    (place.libraries / "extra.py").write_text("whose = 'installed'")
    assert "installed" in place.goes_cold_once()[1]
    (place.folder / "extra.py").write_text("whose = 'own'; open('runs', 'a').write('x')")
    assert "own" in place.stays_cold()[1]
    assert (place.folder / "runs").read_text() == "xxxx"


def test_the_program_runs_as_it_is_now(place):
    (place.folder / "mine.py").write_text("import heavy\nprint(1)")
    place.write("print(1)", "import mine")
    place.goes_cold_once()
    (place.folder / "mine.py").write_text("import heavy\nprint(2)")
    place.write("print(3)", "import mine")
    assert place.compare()[1] == "2\n3\n"
    # The parent uses each of these. One that a .pth file or `heavy` needs cannot be hidden.
    listing = "import logging, sys; print(*sys.modules)"
    needed = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    name = min({"ast", "ctypes", "pickle"} - set(needed))
    (place.folder / f"{name}.py").write_text("print('not the standard one')")
    place.write(f"import {name}")
    assert "not the standard" in place.stays_cold()[1]


def test_the_opening_goes_through_own_modules_and_constants(place):
    (place.folder / "mine" / "inner").mkdir(parents=True)
    (place.folder / "mine" / "__init__.py").write_text("from .inner import settings")
    settings = "import os\nPORT = int(os.getenv('PORT', '1'))\nos.environ['HEAVY_SETTING'] = '{}'"
    place.write("print(heavy.setting, mine.settings.PORT)", "'Docstring.'\nimport mine")
    for value in ("one", "other"):
        (place.folder / "mine" / "inner" / "settings.py").write_text(settings.format(value))
        assert place.goes_cold_once()[1] == f"{value} 1\n"
    assert place.compare(env={"PORT": "2"})[1] == "other 2\n"


@pytest.mark.parametrize(
    "before",
    [
        "import os\nif os.path.exists('flag'): getattr(os, 'environ').update(HEAVY_SETTING='1')",
        "import os; was = os.getenv('HEAVY_IS_THERE')",
        pytest.param("import time; time.sleep = abs", marks=pytest.mark.slow),
        pytest.param("import warnings; warnings.simplefilter('ignore')", marks=pytest.mark.slow),
    ],
)
def test_an_import_that_the_program_may_prepare_is_left_to_it(place, before):
    place.write("print(heavy.setting, heavy.sleep.__name__, globals().get('was'))", before)
    place.run()
    (place.folder / "flag").touch()
    place.compare(then="cold")


@pytest.mark.slow
def test_ps_says_why_an_import_is_left_to_the_program(place, daemon):
    place.environment["WEIGHTHOST_SOCKET"] = str(daemon.socket)
    place.write("", "print()")
    place.stays_cold()
    why = f"each start imports heavy, which comes after line 1 of {place.folder}/app.py"
    eventually(lambda: any(why in str(each.reasons) for each in daemon.client.ps()))


@pytest.mark.parametrize(
    "does",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=1).start()",
        pytest.param("file = open(__file__)", marks=pytest.mark.slow),
        pytest.param("import random; random.seed(0)", marks=pytest.mark.slow),
        pytest.param("import sys; given = sys.argv[1:]", marks=pytest.mark.slow),
    ],
)
def test_an_import_that_a_fork_would_spoil_is_left_to_the_program(place, does):
    (place.libraries / "busy.py").write_text(f"import os; by = os.readlink('/proc/self')\n{does}")
    place.write("print(busy.by == str(os.getpid()))", "import heavy, busy")
    assert place.goes_cold_once()[1] == "True\n"


LAZY = """
import os, random
from time import sleep
by, setting = os.readlink("/proc/self"), os.environ.get("LAZY_SETTING")
"""


@pytest.mark.parametrize(
    ("between", "lazy", "is_early"),
    [
        ("os.environ['UNREAD'] = str(sys.argv)", "", True),
        ("if sys.argv[1:]: os.environ['LAZY_SETTING'] = '1'", "", False),
        ("if sys.argv[1:]: import patches", "", False),
        pytest.param("import kit.lazy", "", False, marks=pytest.mark.slow),
        pytest.param("kit.prepare()", "", False, marks=pytest.mark.slow),
        pytest.param("", "random.random()", False, marks=pytest.mark.slow),
    ],
)
def test_a_lazy_import_is_done_early_only_if_nothing_bears_on_it(place, between, lazy, is_early):
    (place.libraries / "kit").mkdir()
    (place.libraries / "kit" / "__init__.py").write_text(
        "import time\ndef prepare(): time.sleep = abs\ndef use(): from . import lazy; return lazy"
    )
    (place.libraries / "kit" / "lazy.py").write_text(LAZY + lazy)
    (place.folder / "patches.py").write_text("import time; time.sleep = abs")
    code = "print(kit.use().by != str(os.getpid()), kit.use().setting, kit.use().sleep.__name__)"
    place.write(f"{between}\n{code}", "import kit")
    place.run()
    found, expected = (place.run("x", warm=warm)[1].split() for warm in (True, False))
    assert found == [str(is_early), *expected[1:]]
    assert place.starts[-2] == "warm"


def test_signals_reach_the_program_once_and_it_ends_with_the_command(place):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"got it\\n"))
        signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"that is all\\n"))
        print(os.getpid(), flush=True)
        while sys.stdin.readline():
            os.close(1)
    """
    place.write(code)
    place.run()

    def start(**more):
        command = place.start(**more)
        pid = int(command.stdout.readline())
        assert place.last == "warm"
        return command, pid

    command, pid = start(process_group=0)
    for send in (os.kill, os.killpg):
        send(command.pid, signal.SIGUSR1)
        assert command.stdout.readline() == "got it\n"
        command.send_signal(signal.SIGWINCH)
        assert command.stdout.readline() == "that is all\n"
    command.send_signal(signal.SIGTSTP)
    assert os.WSTOPSIG(os.waitpid(command.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    assert psutil.Process(pid).status() == "stopped"
    command.send_signal(signal.SIGCONT)
    # The program outlasts its parent, and a pipe that it closes is closed.
    psutil.Process(pid).parent().parent().kill()
    print(file=command.stdin, flush=True)
    assert command.stdout.read() == ""
    command.stdin.close()
    assert command.wait() == 0

    place.run()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        for is_apart in (False, True):
            command, pid = start(start_new_session=is_apart)
            command.send_signal(number)
            assert command.wait() == -number
            eventually(lambda pid=pid: has_ended(pid))
            assert ("KeyboardInterrupt" in command.stderr.read()) == (number == signal.SIGINT)


class Terminal:
    def __init__(self, place, command):
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            command,
            cwd=place.folder,
            env=place.environment | {"PS1": "ready>", "TERM": "dumb", "HISTFILE": ""},
            preexec_fn=lambda: os.login_tty(slave),
            pass_fds=[slave],
        )
        os.close(slave)
        self._seen = ""

    def type(self, keys, expected):
        os.write(self._master, keys.encode())
        while expected not in self._seen:
            assert select.select([self._master], [], [], 60)[0], self._seen
            self._seen += os.read(self._master, 4096).decode()
        self._seen = self._seen.partition(expected)[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


ASKS = """
    signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"resized"))
    # Python misses a signal that comes just before a read, until something interrupts that read.
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    print("in front:", os.tcgetpgrp(0) == os.getpgrp(), sys.stdout.isatty())
    try:
        for line in open("/dev/tty"):
            print(line.upper())
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.exit(5)
"""


def test_a_warm_program_is_a_job_of_its_shell(place):
    place.write(ASKS)
    line = " ".join(place.line())
    with contextlib.closing(Terminal(place, ["bash", "--norc", "-i"])) as shell:
        for start in ("cold", "warm"):
            shell.type(f"{line}\n", "in front: True True")
            assert place.last == start
            shell.type("one\n", "ONE")
            for _ in range(200):  # News of one stop may come late, and must not affect the next.
                shell.type("\x1a", "Stopped")
                # In the background, reading the terminal stops it again.
                shell.type("bg; wait %1; echo status $?\n", f"status {128 + signal.SIGTTIN}")
                shell.type("fg\ntwo\n", "TWO")
            shell.type("\x03", "ready>")
            shell.type("echo status $?\n", "status 5")


def test_a_warm_program_takes_over_a_terminal_of_its_own(place):
    place.write(ASKS)
    for start in ("cold", "warm"):
        with contextlib.closing(Terminal(place, place.line())) as terminal:
            terminal.type("", "in front: True True")
            assert place.last == start
            terminal.type("one\n", "ONE")
            subprocess.run(["stty", "cols", "50"], stdin=terminal._master, check=True)
            terminal.type("", "resized")
            terminal.type("\x03", "goodbye")
            assert terminal.process.wait(60) == 5


@pytest.mark.slow
def test_many_starts_at_once_make_one_parent_which_ends_when_idle(place):
    place.write("print(sys.argv[1], heavy.generator.random())")
    place.environment["WEIGHTHOST_WARM_IDLE"] = "3"
    for _ in range(2):
        commands = [place.start(str(number)) for number in range(6)]
        numbers, randoms = zip(*(each.communicate()[0].split() for each in commands), strict=True)
        assert numbers == tuple("012345") and len(set(randoms)) == 6
    assert place.starts[6:] == ["warm"] * 6 and "warm" in place.starts[:6]
    eventually(lambda: len(place.parents()) == 1)
    eventually(lambda: not place.parents())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs another user")
def test_a_parent_does_not_answer_another_user(place):
    place.write("")
    place.goes_cold_once()
    (parent,) = eventually(lambda: len(place.parents()) == 1 and place.parents())
    (name,) = {each.laddr for each in parent.net_connections("unix") if each.laddr}

    def is_answered(uid):
        code = f"""if True:
            import marshal, os, socket
            to = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            os.setuid({uid})
            to.connect("\\0{name[1:]}")
            to.send(marshal.dumps("last use"))
            assert to.recv(99)
        """
        return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0

    assert is_answered(0) and not is_answered(65534)


@pytest.mark.slow
def test_a_user_has_at_most_eight_parents(place):
    place.write("")
    for number in range(10):
        place.goes_cold_once(env={"HEAVY_SETTING": str(number)})
    eventually(lambda: len(place.parents()) == 8)
    place.compare(env={"HEAVY_SETTING": "2"})
    place.compare(then="cold", env={"HEAVY_SETTING": "0"})


NET = """
import heavy, sys, torch
heavy.note()

def load(device="cpu"):
    net = torch.nn.Sequential(torch.nn.Embedding(64, 128), torch.nn.Linear(128, 128))
    net.load_state_dict(torch.load("net.pt"))
    return net.to(device).eval().requires_grad_(False)

def answer(device="cpu"):
    return load(device)(torch.tensor([1], device=device)).sum().item()
"""


# As torchao does. A parent that let this start CUDA could not serve.
ASKS_CUDA = """
import os, torch, torch.utils._triton
assert torch.utils._triton.has_triton() in (True, False)
def ask():
    try:
        capability = torch.cuda.get_device_capability()
    except (AssertionError, RuntimeError) as error:
        capability = type(error)
    return torch.cuda.is_available, torch.cuda.is_available(), capability
importer, answers = os.readlink("/proc/self"), ask()
"""


@pytest.fixture
def served(place, daemon):
    """A place whose module `net` loads a model, and whose commands have a daemon."""
    programs.make(place.folder, "net.pt")
    (place.folder / "net.py").write_text(NET)
    place.environment["WEIGHTHOST_SOCKET"] = str(daemon.socket)
    del place.environment["PYTHONDONTWRITEBYTECODE"]
    return place


def test_a_warm_torch_program_shares_sleeps_and_has_fresh_seeds(served, daemon, device):
    code = """
        import net
        assert (asks.importer, asks.answers) == (heavy.importer, asks.ask())
        model = net.load(sys.argv[1])
        x = torch.tensor([1], device=sys.argv[1])
        first = model(x).sum().item()
        print(os.getpid(), flush=True)
        input()
        randoms = random.random(), numpy.random.rand(), torch.rand(1, device=sys.argv[1]).item()
        print(json.dumps([first, model(x).sum().item(), *randoms]))
    """
    served.write(code, "import numpy.random, random, torch, asks")
    (served.libraries / "asks.py").write_text(ASKS_CUDA)
    answers = []
    for start in ("cold", "warm", "warm"):
        command = served.start(device, options=["--strict", "--sleep-after", "0.2"])
        pid = int(command.stdout.readline() or pytest.fail(command.stderr.read()))
        assert served.last == start, daemon.ctl("ps").stdout
        eventually(lambda pid=pid: any(p.pid == pid and p.asleep for p in daemon.client.ps()))
        answers.append(json.loads(command.communicate("\n")[0]))
    assert [len(set(column)) for column in zip(*answers, strict=True)] == [1, 1, 3, 3, 3]
    (parent,) = [each for each in daemon.client.ps() if each.role == "warm parent"]
    assert parent.label == "app.py"
    assert "/dev/nvidia" not in Path(f"/proc/{parent.pid}/maps").read_text()


@pytest.mark.slow
def test_a_warm_transformers_program_follows(served, daemon, device):
    for version in ("one", "two"):
        programs.llama().save_pretrained(served.folder / version)
    daemon.client.load(served.folder / "one", "llama", device=device)
    code = """
        model = AutoModelForCausalLM.from_pretrained("one", device_map=sys.argv[1])
        # The parent has come all the way, though torchao asks CUDA questions.
        module = sys.modules[type(model).__module__]
        print(any(each is vars(module) for each in gc.get_objects()), flush=True)
        while sys.stdin.readline():
            print(model(torch.tensor([[5]], device=sys.argv[1])).logits.sum().item(), flush=True)
    """
    served.write(code, "import gc, torch\nfrom transformers import AutoModelForCausalLM")
    options = ["--strict", "--follow"]
    was_imported, expected = served.run(device, options=options, input="\n")[1].split()
    command = served.start(device, options=options)

    def ask():
        print(file=command.stdin, flush=True)
        return command.stdout.readline().strip()

    assert (was_imported, command.stdout.readline(), served.last) == ("True", "False\n", "warm")
    assert ask() == expected
    daemon.client.load(served.folder / "two", "llama", device=device)
    eventually(lambda: ask() != expected)


@pytest.mark.slow
def test_a_warm_program_forks_and_spawns(served):
    code = """
        import multiprocessing, net
        if __name__ == "__main__":
            print(torch.ones(999, 999).matmul(torch.ones(999, 999)).sum().item(), net.answer())
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(net.answer))
    """
    served.write(code, "import torch")
    outputs = [served.run(options=["--strict"])[:2] for _ in range(2)]
    assert outputs[0] == outputs[1] and len(set(outputs[0][1].split())) == 2
    assert "warm" in (served.folder / "starts").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "second"), [([], "warm"), (["--preload"], "warm"), (["-k", "gevent"], "cold")]
)
def test_gunicorn_starts_warm(served, flags, second):
    if "gevent" in flags:
        pytest.importorskip("gevent")
    (served.folder / "web.py").write_text(
        "import net\ndef app(_, reply):\n    reply('200 OK', [])\n    yield b'%f' % net.answer()"
    )
    answers = set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        served.command = [str(Path(sys.executable).with_name("gunicorn")), "-w", "2", *flags]
        served.command += ["--no-control-socket", "-b", f"fd://{listener.fileno()}", "web:app"]
        for start in ("cold", second):
            command = served.start(options=["--strict"], pass_fds=[listener.fileno()])
            address = "http://{}:{}".format(*listener.getsockname())
            with urllib.request.urlopen(address, timeout=200) as reply:
                answers.add(float(reply.read()))
            assert served.last == start
            command.terminate()
            assert command.wait() == 0
    assert len(answers) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "settings", "second"),
    [
        ([], "workers = 2", "warm"),
        (["-e", "HEAVY_SETTING=1"], "workers = 2", "cold"),
        ([], "workers = 2; raw_env = ['HEAVY_SETTING=1']", "cold"),
    ],
)
def test_gunicorn_is_cold_if_it_prepares_imports(place, flags, settings, second):
    (place.folder / "gunicorn.conf.py").write_text(settings)
    (place.folder / "app.py").write_text(
        "import heavy, os\nheavy.note()\napp = print\n"
        "os.write(1, f'{heavy.setting} {heavy.generator.random()}\\n'.encode())"
    )
    place.command = [str(Path(sys.executable).with_name("gunicorn")), "--no-control-socket", *flags]
    for start in ("cold", second):
        command = place.start("-b", f"unix:{start}.sock", "app:app")
        values, randoms = zip(*(command.stdout.readline().split() for _ in range(2)), strict=True)
        assert (place.last, len(set(randoms))) == (start, 2)
        assert set(values) == {"None" if second == "warm" else "1"}
        command.terminate()
        command.wait()


@pytest.mark.slow
def test_celery_starts_warm(served):
    pytest.importorskip("celery")
    (served.folder / "mail").mkdir()
    (served.folder / "tasks.py").write_text("""
import celery, net, os
app = celery.Celery(broker="filesystem://")
app.conf.broker_transport_options = dict.fromkeys(["data_folder_in", "data_folder_out"], "mail")

@app.task
def work():
    os.write(1, b"answer %f\\n" % net.answer())

@celery.signals.worker_ready.connect
def begin(**_):
    work.delay()
""")
    served.command = [sys.executable, "-m", "celery", "-q", "-A", "tasks", "worker", "-c", "2"]
    answers = set()
    for start in ("cold", "warm"):
        command = served.start(options=["--strict"], env={"C_FORCE_ROOT": "1"})
        answers.add(next(line for line in command.stdout if line.startswith("answer")))
        assert served.last == start
        command.terminate()
        assert command.wait() == 0
    assert len(answers) == 1
