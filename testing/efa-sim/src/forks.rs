//! Keeps registered pages from forked children, as an old rdma-core does once it is asked to.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;

use rangemap::RangeMap;

use crate::memory::{Span, page_bytes};

/// How many registrations each page is in.
#[derive(Debug, Default)]
pub(crate) struct DontForkPages(RangeMap<usize, usize>);

impl DontForkPages {
    pub(crate) fn add(&mut self, span: Span) {
        let pages = pages(span);
        let gaps = self.0.gaps(&pages).map(|gap| (gap, 0));
        for (run, count) in gaps.chain(self.runs(&pages)).collect::<Vec<_>>() {
            self.0.insert(run, count + 1);
        }
        advise(pages, libc::MADV_DONTFORK);
    }

    pub(crate) fn remove(&mut self, span: Span) {
        for (run, count) in self.runs(&pages(span)) {
            if count > 1 {
                self.0.insert(run, count - 1);
            } else {
                self.0.remove(run.clone());
                advise(run, libc::MADV_DOFORK);
            }
        }
    }

    fn runs(&self, pages: &Range<usize>) -> Vec<(Range<usize>, usize)> {
        let clip = |run: &Range<usize>| run.start.max(pages.start)..run.end.min(pages.end);
        let runs = self.0.overlapping(pages);
        runs.map(|(run, &count)| (clip(run), count)).collect()
    }
}

fn pages(span: Span) -> Range<usize> {
    let (start, end) = (span.address(), span.address() + span.len());
    start - start % page_bytes()..end.next_multiple_of(page_bytes())
}

/// A failure is ignored: it means that the client has unmapped the pages, which it may do before it
/// deregisters.
#[allow(unsafe_code)]
fn advise(pages: Range<usize>, advice: c_int) {
    let start = ptr::without_provenance_mut(pages.start);
    // SAFETY: neither advice changes this process's memory. The client has asked for fork safety.
    unsafe { libc::madvise(start, pages.len(), advice) };
}
