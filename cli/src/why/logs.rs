//! Finds the plugin's tags in logs of any length, whatever a launcher has put around them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use memchr::memmem::{self, Finder};
use multirail_telemetry::tag::{self, Tag};
use walkdir::WalkDir;

use super::evidence::Evidence;
use crate::terminal::escape;

/// A longer line, such as a progress bar's, is read in parts.
const PART_BYTES: u64 = 64 << 10;

/// How much of the words before a tag is kept.
const TEXT_BYTES_MAX: usize = 384;

/// Parts overlap by this much, so that each report is whole in one of them.
const OVERLAP_BYTES: usize = TEXT_BYTES_MAX + tag::BYTES_MAX;

const STALL_WORDS: &str = "Stall on ";
const HOST_BYTES_MAX: usize = 64;

/// A log that was copied from a web page has these for spaces.
const NO_BREAK_SPACE: &str = "\u{a0}";

/// How files start that are not plain text, and what makes them so.
const ENCODINGS: [(&[u8], &str); 6] = [
    (b"\x1f\x8b", "zcat"),
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"\xfd7zXZ", "xzcat"),
    (b"PK\x03\x04", "unzip -p"),
    (b"\xff\xfe", "iconv -f UTF-16"),
    (b"\xfe\xff", "iconv -f UTF-16"),
];

/// Reads a file, the files in a folder, or standard input.
pub(super) fn read_path(path: &Path, evidence: &mut Evidence) -> Result<()> {
    if path == Path::new("-") {
        return read(io::stdin().lock(), evidence).context("cannot read standard input");
    }
    // A pipe is read only if it was named, since one in a folder may never end.
    if !path.is_dir() {
        return read_file(path, evidence);
    }
    for entry in WalkDir::new(path).sort_by_file_name() {
        let outcome = match entry {
            Ok(entry) if entry.path().is_file() => read_file(entry.path(), evidence),
            Ok(_) => Ok(()),
            Err(error) => Err(anyhow!("{error}")),
        };
        // A job's folder holds more than logs.
        if let Err(error) = outcome {
            evidence.note_unread(escape(&format!("{error:#}")));
        }
    }
    Ok(())
}

fn read_file(path: &Path, evidence: &mut Evidence) -> Result<()> {
    (File::open(path).map_err(Into::into))
        .and_then(|file| read(file, evidence))
        .with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn read(log: impl Read, evidence: &mut Evidence) -> Result<()> {
    let mut log = BufReader::with_capacity(PART_BYTES as usize, log);
    let start = log.fill_buf()?;
    if let Some((_, program)) = ENCODINGS.iter().find(|it| start.starts_with(it.0)) {
        bail!("it is not plain text. Try `{program} FILE | multirail why -`");
    }
    let mut line = Vec::new();
    loop {
        let count = (&mut log).take(PART_BYTES).read_until(b'\n', &mut line)?;
        let goes_on = count as u64 == PART_BYTES && !line.ends_with(b"\n");
        let kept = if goes_on { OVERLAP_BYTES } else { 0 };
        read_line(&line, line.len() - kept, evidence);
        line.drain(..line.len() - kept);
        if count == 0 {
            return Ok(());
        }
    }
}

/// A report that starts at `end` or later may be whole only in the line's next part.
fn read_line(line: &[u8], end: usize, evidence: &mut Evidence) {
    static FINDERS: LazyLock<[Finder<'_>; 3]> =
        LazyLock::new(|| [tag::OPENING, STALL_WORDS, NO_BREAK_SPACE].map(Finder::new));
    let [tags, stalls, no_break_spaces] = &*FINDERS;
    if end == line.len() && no_break_spaces.find(line).is_some() {
        let plain = String::from_utf8_lossy(line).replace(NO_BREAK_SPACE, " ");
        return read_line(plain.as_bytes(), plain.len(), evidence);
    }
    // The starts of the stall reports whose tags have not come yet.
    let mut untagged = BTreeSet::from_iter(stalls.find_iter(line));
    let mut text_start = 0;
    for at in tags.find_iter(line) {
        let stall = untagged.range(..at).next_back().copied();
        let Some((tag, len)) = Tag::parse(&line[at..]) else {
            if at < end && stall.is_none() {
                evidence.note_damage(None);
            }
            continue;
        };
        if let Some(start) = stall.filter(|_| tag.waited_ms.is_some()) {
            untagged.remove(&start);
        }
        let before = &line[text_start.max(at.saturating_sub(TEXT_BYTES_MAX))..at];
        text_start = at + len;
        let after = &line[text_start..line.len().min(text_start + TEXT_BYTES_MAX)];
        let has = |text: &[u8], words: &str| memmem::find(text, words.as_bytes()).is_some();
        evidence.has_hidden_lines |= has(before, " like this: ");
        evidence.has_merged_lines |= has(after, "x across cluster]");
        evidence.add(tag, &own_words(before));
    }
    for start in untagged.range(..end) {
        let rest = &line[start + STALL_WORDS.len()..];
        let colon = (rest.iter().take(HOST_BYTES_MAX)).position(|&byte| byte == b':');
        let host = colon.map(|colon| String::from_utf8_lossy(&rest[..colon]));
        evidence.note_damage(host.as_deref());
    }
}

/// Leaves out what NCCL and the launcher have put in front.
fn own_words(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    let after_prefix = || Some(text.rfind("NET/OFI ")? + "NET/OFI ".len());
    let start = text.rfind(STALL_WORDS).or_else(after_prefix);
    text[start.unwrap_or(0)..].trim().into()
}
