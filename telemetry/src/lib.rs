//! How a multirail process shows its figures and traces to the tools on its host, and limits its [`warnings`].
//!
//! It keeps a [`Report`] in an anonymous file, which tools find through `/proc`. So only its owner
//! and root can read it, and nothing is left when the process ends, however that happens.
//!
//! Publishing and reading are blocking, and off the data path. The kernel orders them, so no loom
//! model covers them. The only unsafe code is in [`without_sigxfsz`].
//!
//! # Trusted
//!
//! - A read of the file sees the writes to it in the order in which they were made.
//! - A process reports truthfully about itself. It can show any figures, though only under its own
//!   id.
//! - Users have few ids. Each subordinate id has a quota of its own, and listing `/proc` takes time
//!   for every process and descriptor.
//!
//! # Evidence
//!
//! Tests named `live::` are in `cli/tests/command/`.
//!
//! | Invariant | Evidence |
//! | --- | --- |
//! | A reader takes a report only if the file's change count was even, and the same before and after. The writer never waits for it. | tests `a_reader_never_gets_parts_of_two_reports`, `a_report_that_is_half_written_or_too_large_or_garbled_is_an_error` |
//! | A report counts only for the process that holds its record lock, which no child inherits. | `live::a_stopped_process_is_called_so_and_a_killed_one_leaves_nothing` |
//! | Only its owner and root can read it. | `live::another_user_sees_nothing` |
//! | A report is anyone's input. What it costs its reader is bounded for each user (`docs/monitoring.md`). | tests `each_list_and_name_has_a_limit`, `the_sums_of_a_repeated_device_saturate`; `live::a_user_with_too_many_reports_hides_only_their_own` |
//! | Its names stay text, in labels and on a terminal. | `live::names_stay_text_in_labels_and_on_the_terminal` |

mod fault;
mod identity;
mod parse;
pub mod perfetto;
mod quota;
mod report;
mod report_file;
mod size_limit;
pub mod spans;
pub mod tag;
pub mod warnings;

pub use multirail_core::rdma::{Journal, Latencies, Metrics, RailMetrics};

pub use self::fault::Fault;
pub use self::identity::{Identity, Process};
pub use self::report::{DeviceReport, Report};
pub use self::report_file::{ProcessReport, Publisher, read_reports};
pub use self::size_limit::without_sigxfsz;
