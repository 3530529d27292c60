//! Running the command, and reading what it says.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

/// The standard output and standard error of a run that ends with `status`.
#[track_caller]
pub(crate) fn run(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    (stdout, stderr)
}

#[track_caller]
pub(crate) fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in {text:?}");
    assert!(!text.contains('\x1b'), "a control code in {text:?}");
}

/// Starts `command` on a new terminal, and returns the side that shows what it writes.
pub(crate) fn start_on_a_terminal(mut command: Command) -> (Child, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    command
        .env("TERM", "xterm")
        .stdout(terminal.try_clone().unwrap())
        .stderr(terminal);
    (command.spawn().unwrap(), screen.into())
}

/// All that `command` writes to a terminal.
pub(crate) fn on_a_terminal(command: Command) -> String {
    let (mut child, mut screen) = start_on_a_terminal(command);
    let mut bytes = Vec::new();
    // Reading a terminal whose other side has closed gives an error, not an end of file.
    let _ = screen.read_to_end(&mut bytes);
    child.wait().unwrap();
    String::from_utf8(bytes).unwrap()
}

/// A `--listen` on a free port.
pub(crate) struct Server {
    process: Child,
    stderr: BufReader<ChildStderr>,
    pub(crate) address: String,
}

impl Server {
    pub(crate) fn start(command: &mut Command) -> Self {
        command.arg("--listen=127.0.0.1:0");
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        // Made first, so that a panic below ends the process.
        let mut server = Self {
            stderr: BufReader::new(process.stderr.take().unwrap()),
            process,
            address: String::new(),
        };
        let mut lines = (&mut server.stderr).lines().map(Result::unwrap);
        let address = lines.find_map(|line| Some(line.strip_prefix("listening on ")?.into()));
        server.address = address.expect("the server listens");
        server
    }

    #[track_caller]
    pub(crate) fn ends_with(mut self, status: i32, expected: &str) {
        let stderr = io::read_to_string(&mut self.stderr).unwrap();
        assert_eq!(
            self.process.wait().unwrap().code(),
            Some(status),
            "{stderr}"
        );
        assert_has(&stderr, expected);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Reports a skipped test straight to standard error, since the harness would capture `eprintln!`.
pub(crate) fn skip(what_and_why: &str) {
    _ = writeln!(io::stderr(), "SKIPPED {what_and_why}");
}
