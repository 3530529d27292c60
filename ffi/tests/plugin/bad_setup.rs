//! Starting and connecting when it cannot work, and how much is said about it.

use multirail_nccl_abi::client::Handle;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{HANDLE_BYTES, ResultCode, Version};

use crate::job::Job;
use crate::rank::pair;
use crate::raw::{NULL, assert_refused};
use crate::setup::Setup;
use crate::traffic::{MIXED, Plan, exchange, finish, poll};

#[test]
fn calls_before_init_fail() {
    Job::of(1).version(Version::V10).run(|rank| {
        let (plugin, mut out, mut room) = (rank.load(), NULL, Handle([0; HANDLE_BYTES]));
        let (table, room) = (plugin.table(), (&raw mut room).cast());
        // SAFETY: every pointer is to a local with room enough. There is no logger to warn yet.
        let outcomes = unsafe {
            [
                table.devices(&mut 0),
                table.get_properties(0, room),
                table.listen(NULL, 0, room, &mut out),
                table.connect(NULL, 0, room, &mut out),
            ]
        };
        for outcome in outcomes {
            assert_eq!(outcome.unwrap_err().code(), Some(ResultCode::INVALID_USAGE));
        }

        rank.load_as(Version::V11).init(1)?.finalize()?;
        // SAFETY: the pointer is to a temporary.
        assert_refused(
            ResultCode::INVALID_USAGE,
            "not been initialised",
            || unsafe { table.devices(&mut 0) },
        );
        assert_eq!(plugin.init(1)?.devices()?, 1);
        Ok(())
    });
}

#[test]
fn init_says_why_it_cannot_start() {
    for (variable, value, code, words) in [
        (
            "OFI_NCCL_FORCE_NUM_RAILS",
            "many",
            ResultCode::INVALID_USAGE,
            r#"OFI_NCCL_FORCE_NUM_RAILS="many" is not valid: expected"#,
        ),
        (
            "OFI_NCCL_PROTOCOL",
            "%s%n\x1b",
            ResultCode::INVALID_USAGE,
            r#"OFI_NCCL_PROTOCOL="%s%n\u{1b}""#,
        ),
        (
            "FI_PROVIDER",
            "nonesuch",
            ResultCode::SYSTEM_ERROR,
            "FI_PROVIDER",
        ),
    ] {
        Job::of(1).set(variable, value).run(|rank| {
            for version in Version::ALL {
                assert_refused(code, words, || rank.load_as(version).init(1));
            }
            Ok(())
        });
    }
}

#[test]
fn sendrecv_is_refused_where_efa_direct_is_the_only_fabric() {
    let job = Job::of(1).on(Setup::P5_SENDRECV);
    job.set("EFA_SIM_FABRIC", "efa-direct").run(|rank| {
        assert_refused(ResultCode::SYSTEM_ERROR, "tagged", || rank.init());
        Ok(())
    });
}

#[test]
fn a_foreign_or_garbled_handle_is_refused() {
    Job::of(1).run(|rank| {
        let context = rank.init()?;
        let listener = context.listen(0)?;
        let assert_bad = |handle, words| {
            assert_refused(ResultCode::INVALID_ARGUMENT, words, || {
                context.connector(0, handle).connect()
            });
        };
        for byte in [0, 0xff] {
            assert_bad(
                Handle([byte; HANDLE_BYTES]),
                "do all ranks load the same plugin?",
            );
        }
        for index in 0..HANDLE_BYTES {
            let mut handle = listener.handle();
            handle.0[index] ^= 0x10;
            assert_bad(
                handle,
                match index {
                    0..4 => "is not multirail's",
                    4..6 => "the peer speaks version",
                    _ => "is garbled",
                },
            );
        }
        exchange(&pair(&context, &context)?, Plan::once(MIXED))
    });
}

#[test]
fn the_handle_of_a_closed_listener_is_refused() {
    Job::of(1).run(|rank| {
        let (here, there) = (rank.init()?, rank.init()?);
        let stale = there.listen(0)?.handle();
        let mut successor = there.listen(0)?;
        let mut connector = here.connector(0, stale);
        assert_refused(ResultCode::REMOTE_ERROR, "its listener is closed", || {
            poll(|| connector.connect())
        });
        assert!(successor.accept()?.is_none());
        Ok(())
    });
}

#[test]
fn a_failed_connection_warns_once_however_often_it_is_polled() {
    Job::of(1).run(|rank| {
        let (sender, receiver) = pair(&rank.init()?, &rank.init()?)?;
        let mut buffer = receiver.register(64)?;
        let mut request = poll(|| receiver.irecv(&mut [buffer.slot(.., 0)]))?;
        sender.close()?;
        assert_refused(
            ResultCode::REMOTE_ERROR,
            "the peer closed the connection",
            || finish(&mut request),
        );

        let log = Capture::all_threads();
        for _ in 0..10_000 {
            let errors = [
                request.test().unwrap_err(),
                receiver.irecv(&mut [buffer.slot(.., 0)]).unwrap_err(),
            ];
            assert_eq!(
                errors.map(|error| error.code()),
                [Some(ResultCode::REMOTE_ERROR); 2]
            );
        }
        assert_eq!(log.lines(), []);
        Ok(())
    });
}
