//! Writing for people, without panicking on a closed stream or obeying foreign control codes.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// A failure that needs no message from this process.
#[derive(Debug)]
pub(crate) struct Silent(pub(crate) &'static str);

impl Display for Silent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Silent {}

/// Writes a line of results to standard output.
pub(crate) fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            Err(Silent("its output was closed").into())
        }
        written => written.context("cannot write the results"),
    }
}

/// Writes an escaped line to standard error, in one piece, since a peer may share the stream.
pub(crate) fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", escape(&line.to_string())).as_bytes());
}

/// Spells out whatever could move the cursor, start a line or reorder text.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_spelt_out() {
        assert_eq!(
            escape("a\n\x1b[2J\u{9b}\u{202e}"),
            r"a\n\u{1b}[2J\u{9b}\u{202e}"
        );
    }

    #[test]
    fn plain_and_escaped_text_stay_as_they_are() {
        let text = r#"it's "größer" \u{1b}"#;
        assert_eq!(escape(text), text);
    }
}
