//! The variables that a job would have: this process's, and those that NCCL adds from its files.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The most that is read of a configuration file, in case it is a device such as `/dev/zero`.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// The variables, with the file that each came from, if it did.
#[derive(Debug)]
pub struct Environment(BTreeMap<OsString, (OsString, Option<PathBuf>)>);

impl Environment {
    /// Reads them as NCCL does, where the first value wins. `root` is `/`, except in tests.
    pub fn of_a_job(root: &Path) -> Self {
        let own = env::vars_os().map(|(name, value)| (name, (value, None)));
        let mut environment = Self(own.collect());
        let users = match env::var_os("NCCL_CONF_FILE").filter(|file| !file.is_empty()) {
            Some(file) => Some(file.into()),
            None => env::var_os("HOME").map(|home| Path::new(&home).join(".nccl.conf")),
        };
        for file in users.into_iter().chain([root.join("etc/nccl.conf")]) {
            environment.add_file(&file);
        }
        environment
    }

    fn add_file(&mut self, path: &Path) {
        let mut text = Vec::new();
        // NCCL skips a file that it cannot read.
        let _ = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX).read_to_end(&mut text));
        for (name, value) in text.split(|&byte| byte == b'\n').filter_map(assignment) {
            let entry = self.0.entry(name.into());
            entry.or_insert_with(|| (value.into(), Some(path.into())));
        }
    }

    /// Every name, with its value.
    pub fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, (value, _))| (&**name, &**value))
    }

    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        Some(&self.0.get(OsStr::new(name))?.0)
    }

    /// The value of `name` as the plugin reads it: without the space around it, and never empty.
    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        Some(self.get(name)?.to_str()?.trim()).filter(|text| !text.is_empty())
    }

    /// The number that NCCL takes `name` for, unless it keeps its default.
    pub(crate) fn nccl_number(&self, name: &str) -> Option<i64> {
        multirail_nccl_abi::integer_param(&self.get(name)?.to_string_lossy())
    }

    /// The file that sets `name`, unless the process's own environment does.
    pub fn file_of(&self, name: &str) -> Option<&Path> {
        self.0.get(OsStr::new(name))?.1.as_deref()
    }

    /// `NAME="value"`, and the file that says so, if one does.
    pub(crate) fn quote(&self, name: &str) -> String {
        let value = self.get(name).unwrap_or_default();
        match self.file_of(name) {
            Some(file) => format!("{name}={value:?} (in {})", file.display()),
            None => format!("{name}={value:?}"),
        }
    }
}

/// NCCL trims nothing but the line's end.
fn assignment(line: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let (name, value) = line.split_at(memchr::memchr(b'=', line)?);
    let counts = !name.is_empty() && !name.starts_with(b"#") && !line.contains(&0);
    counts.then(|| (OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_nccl_reads_them() {
        for (line, name, value) in [
            ("A=b=c\r", "A", "b=c"),
            ("A = b", "A ", " b"),
            ("A=", "A", ""),
        ] {
            assert_eq!(
                assignment(line.as_bytes()),
                Some((name.as_ref(), value.as_ref()))
            );
        }
        for line in ["", "# A=b", "A", "=b", "A=\0"] {
            assert_eq!(assignment(line.as_bytes()), None, "{line:?}");
        }
    }
}
