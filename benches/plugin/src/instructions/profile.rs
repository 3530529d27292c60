//! Reads callgrind's output, written without compression.

use std::path::Path;

use anyhow::{Context, Result};

/// The instructions in `plugin`, and in whatever it calls but `provider`.
pub(super) fn instructions_of(profile: &str, plugin: &Path, provider: &Path) -> Result<u64> {
    let (mut object, mut callee, mut is_call, mut total) = (Path::new(""), None, false, 0);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("ob", path)) => object = Path::new(path),
            Some(("cob", path)) => callee = Some(Path::new(path)),
            Some(("calls", _)) => is_call = true,
            None if line.starts_with(|it: char| it.is_ascii_digit()) => {
                let cost = line.split(' ').nth(1).unwrap_or("0").parse::<u64>();
                let cost = cost.with_context(|| format!("callgrind wrote {line:?}"))?;
                // A call's line holds its inclusive cost. `cob` is omitted for a call within one
                // object.
                let is_elsewhere = callee.is_some_and(|it| it != plugin && it != provider);
                if object == plugin && (!is_call || is_elsewhere) {
                    total += cost;
                }
                (callee, is_call) = (None, false);
            }
            _ => {}
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugin_and_its_calls_to_libc_count_once_and_nothing_else_does() {
        let profile = "events: Ir
ob=/bench\nfn=main\n7 5000\ncob=/plugin\ncfn=isend\ncalls=1 0\n7 4321
ob=/plugin\nfn=isend\n3 1\n4\ncfn=post\ncalls=1 9\n5 4320
fn=post\n9 20\ncob=/libc\ncfn=memcpy\ncalls=2 0\n9 300\ncob=/provider\ncfn=send\ncalls=1 0\n10 4000
ob=/provider\nfn=send\n0 3000\ncob=/libc\ncfn=memcpy\ncalls=1 0\n0 1000
ob=/libc\nfn=memcpy\n0 1300
totals: 9321";
        let count = instructions_of(profile, "/plugin".as_ref(), "/provider".as_ref());
        assert_eq!(count.unwrap(), 321);
    }
}
