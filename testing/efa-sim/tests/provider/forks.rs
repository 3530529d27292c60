//! What a forked child has of registered memory.

use crate::client::{ANY, Node, close};
use crate::process::passes;

/// Which of the three pages at `start` a child has.
fn inherited(start: *mut u8) -> [bool; 3] {
    let page_bytes = rustix::param::page_size();
    // SAFETY: the child makes only system calls, which touch no memory.
    [0, 1, 2].map(|page| unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(libc::msync(
                start.add(page * page_bytes).cast(),
                1,
                libc::MS_ASYNC,
            ));
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status == 0
    })
}

#[test]
fn fork_safety_withholds_whole_pages_until_their_last_registration_closes() {
    for (setting, is_off) in [("1", false), ("0", true)] {
        passes(&[("FI_EFA_FORK_SAFE", setting)], || {
            let (node, page_bytes) = (Node::open(0, 0), rustix::param::page_size());
            let mut pages = memmap2::MmapMut::map_anon(3 * page_bytes).unwrap();
            let start = pages.as_mut_ptr();
            let register = |offset, len| node.register(start.wrapping_add(offset), len, ANY);
            let across = register(page_bytes - 1, 2).unwrap();
            let inside = register(page_bytes + 9, 1).unwrap();
            assert_eq!(inherited(start), [is_off, is_off, true]);
            close(across.region);
            assert_eq!(inherited(start), [true, is_off, true]);
            close(inside.region);
            assert_eq!(inherited(start), [true; 3]);
        });
    }
}
