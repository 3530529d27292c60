//! Keeps NCCL's topology where any process that inherits its path can read it.
//!
//! A path through `/proc` would die with the descriptor or with this process, and children outlive
//! both. So it is a plain file, which is never removed. Its name comes from its contents, so that a
//! host has one for each layout however many processes run.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path};

use multirail_telemetry::without_sigxfsz;
use tempfile::NamedTempFile;

const FOLDER: &str = "multirail-";
const FILE: &str = "nccl-topology-";

/// NCCL cannot run without this folder, so even a read-only container has it.
const SHARED_MEMORY: &str = "/dev/shm";

/// Whether [`save`] made this path, in any process.
pub(super) fn is_ours(path: &OsStr) -> bool {
    let mut parts = Path::new(path).iter().rev().map(OsStr::to_string_lossy);
    [FILE, FOLDER].map(|prefix| parts.next().is_some_and(|part| part.starts_with(prefix)))
        == [true; 2]
}

/// The absolute path of a file that holds `xml`.
pub(super) fn save(xml: &str) -> io::Result<OsString> {
    let temporary = std::env::temp_dir();
    save_under(&temporary, xml).or_else(|error| {
        let error = io::Error::other(format!("cannot write in {temporary:?}: {error}"));
        save_under(Path::new(SHARED_MEMORY), xml).map_err(|_| error)
    })
}

fn save_under(shared: &Path, xml: &str) -> io::Result<OsString> {
    let user = rustix::process::geteuid().as_raw();
    let folder = path::absolute(shared)?.join(format!("{FOLDER}{user}"));
    match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    // Another user could have made the folder first, to choose what NCCL reads or where we write.
    let found = fs::symlink_metadata(&folder)?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("{folder:?} is not ours alone")));
    }

    let mut hasher = DefaultHasher::new();
    xml.hash(&mut hasher);
    let path = folder.join(format!("{FILE}{:016x}.xml", hasher.finish()));
    if fs::read(&path).ok().as_deref() != Some(xml.as_bytes()) {
        // Other ranks may be reading the file, so replace it in one step.
        let mut draft = NamedTempFile::new_in(&folder)?;
        without_sigxfsz(|| draft.write_all(xml.as_bytes()))?;
        draft.persist(&path)?;
    }
    Ok(path.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn each_text_has_one_file_which_is_rewritten_if_need_be() {
        let shared = tempfile::tempdir().unwrap();
        let save = |xml| save_under(shared.path(), xml).unwrap();
        let path = save("a");
        fs::write(&path, "spoilt").unwrap();
        assert!(save("a") == path && save("b") != path && is_ours(&path));
        assert_eq!(fs::read_to_string(&path).unwrap(), "a");
        let folder = Path::new(&path).parent().unwrap();
        assert_eq!(fs::read_dir(folder).unwrap().count(), 2);

        let copy = shared.path().join(Path::new(&path).file_name().unwrap());
        assert!(!is_ours(copy.as_os_str()) && !is_ours("".as_ref()));
    }

    #[test]
    fn a_folder_that_others_may_write_or_a_link_is_refused() {
        let shared = tempfile::tempdir().unwrap();
        let path = save_under(shared.path(), "a").unwrap();
        let (folder, moved) = (Path::new(&path).parent().unwrap(), shared.path().join("x"));
        let refusal = || save_under(shared.path(), "a").unwrap_err().to_string();

        fs::rename(folder, &moved).unwrap();
        symlink(&moved, folder).unwrap();
        assert!(refusal().contains("is not ours alone"));
        fs::remove_file(folder).unwrap();
        fs::rename(&moved, folder).unwrap();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(refusal().contains("is not ours alone"));
    }
}
