//! Arguments that are never right: each gets a code and one warning, and harms nothing.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use multirail_nccl_abi::client::{
    Buffer, Context, Error, Listener, RecvComm, Result, SendComm, Table,
};
use multirail_nccl_abi::{HANDLE_BYTES, PtrKind, ResultCode, Version};

use crate::job::Job;
use crate::rank::pair;
use crate::raw::{NULL, Ptr, assert_refused};
use crate::traffic::{MIXED, Plan, exchange};

const LEN: usize = 4096;

/// One good object of each kind.
struct Scene {
    table: Table,
    context: Context,
    listener: Listener,
    comms: (SendComm, RecvComm),
    from: Buffer,
    into: Buffer,
}

/// Runs `calls` through `versions`, and shows that the connection works afterwards.
fn with_scene(versions: &[Version], calls: impl Fn(&Scene) -> Result<()>) {
    Job::of(1).rails(1).run(|rank| {
        for &version in versions {
            let plugin = rank.load_as(version);
            let context = plugin.init(1)?;
            let comms = pair(&context, &context)?;
            let scene = Scene {
                table: *plugin.table(),
                listener: context.listen(0)?,
                from: comms.0.register(LEN)?,
                into: comms.1.register(LEN)?,
                context,
                comms,
            };
            calls(&scene)?;
            exchange(&scene.comms, Plan::once(MIXED))?;
        }
        Ok(())
    });
}

/// Asserts of each `"words" => call` that it is refused as an invalid argument.
macro_rules! invalid {
    ($($words:expr => $call:expr;)*) => {$(
        // SAFETY: each pointer is null or to a live object, which is all that the plugin asks.
        assert_refused(ResultCode::INVALID_ARGUMENT, $words, || unsafe { $call });
    )*};
}

#[test]
fn null_in_a_set_up_call_is_refused() {
    with_scene(&Version::ALL, |scene| {
        let (table, listener, comms, from) =
            (&scene.table, &scene.listener, &scene.comms, &scene.from);
        let (context, comm, data) = (
            scene.context.as_ptr(),
            comms.0.as_ptr(),
            from.as_ptr().cast(),
        );
        let (mut handle, mut out) = (listener.handle(), NULL);
        let (handle, host) = ((&raw mut handle).cast(), PtrKind::HOST);
        invalid! {
            "devices failed: the place for the count is NULL" => table.devices(null_mut());
            "the place for the properties is NULL" => table.get_properties(0, NULL);
            "listen failed: the connection handle is NULL" => table.listen(context, 0, NULL, &mut out);
            "the place for the listener is NULL" => table.listen(context, 0, handle, null_mut());
            "connect failed: the connection handle is NULL" => table.connect(context, 0, NULL, &mut out);
            "the place for the communicator is NULL" => table.connect(context, 0, handle, null_mut());
            "accept failed: the listener is NULL" => table.accept(NULL, &mut out);
            "the place for the communicator is NULL" => table.accept(listener.as_ptr(), null_mut());
            "regMr failed: the communicator is NULL" => table.reg_mr(NULL, data, LEN, host, &mut out);
            "the memory to register is NULL" => table.reg_mr(comm, NULL, LEN, host, &mut out);
            "the place for the memory handle is NULL" => table.reg_mr(comm, data, LEN, host, null_mut());
            "regMrDmaBuf failed: the communicator is NULL" => table.reg_mr_dma_buf(NULL, data, LEN, host, 0, 0, &mut out);
            "the memory to register is NULL" => table.reg_mr_dma_buf(comm, NULL, LEN, host, 0, 0, &mut out);
            "the place for the memory handle is NULL" => table.reg_mr_dma_buf(comm, data, LEN, host, 0, 0, null_mut());
        }
        if table.version() >= Version::V11 {
            invalid! {
                "init failed: the place for the context is NULL" => table.init(null_mut(), 1);
                "listen failed: the context is NULL" => table.listen(NULL, 0, handle, &mut out);
                "connect failed: the context is NULL" => table.connect(NULL, 0, handle, &mut out);
                "finalize failed: the context is NULL" => table.finalize(NULL);
            }
        }
        Ok(())
    });
}

/// The arguments of `irecv` and `iflush`, for spoiling one at a time.
#[derive(Clone, Copy)]
struct Group {
    comm: Ptr,
    count: c_int,
    data: Option<Ptr>,
    size: Option<c_int>,
    mhandle: Option<Ptr>,
    has_request: bool,
}

fn pointer<T>(value: &mut Option<T>) -> *mut T {
    value.as_mut().map_or(null_mut(), |value| value)
}

impl Group {
    fn good(Scene { comms, into, .. }: &Scene) -> Self {
        Self {
            comm: comms.1.as_ptr(),
            count: 1,
            data: Some(into.as_ptr().cast()),
            size: Some(LEN as c_int),
            mhandle: Some(into.mhandle()),
            has_request: true,
        }
    }

    /// The arrays have one entry, so any other count must be one that is refused.
    #[track_caller]
    fn assert_invalid(mut self, table: &Table, words: &str) {
        let mut request = self.has_request.then_some(NULL);
        let mut wide = self.size.map(|size| [size as usize]);
        let (data, mhandles, request) = (
            pointer(&mut self.data),
            pointer(&mut self.mhandle),
            pointer(&mut request),
        );
        invalid! {
            words => table.irecv(self.comm, self.count, data, wide.as_mut().map(|wide| &mut wide[..]), &mut 0, mhandles, request);
            words => table.iflush(self.comm, self.count, data, pointer(&mut self.size), mhandles, request);
        }
    }
}

#[test]
fn null_in_a_data_call_is_refused() {
    with_scene(&Version::ALL, |scene| {
        let (table, comms, from, into) = (&scene.table, &scene.comms, &scene.from, &scene.into);
        let good = Group::good(scene);
        for (words, group) in [
            ("the communicator is NULL", Group { comm: NULL, ..good }),
            ("the array of buffers is NULL", Group { data: None, ..good }),
            (
                "outside their registration",
                Group {
                    data: Some(NULL),
                    ..good
                },
            ),
            ("the array of sizes is NULL", Group { size: None, ..good }),
            (
                "the array of memory handles is NULL",
                Group {
                    mhandle: None,
                    ..good
                },
            ),
            (
                "the memory handle is NULL",
                Group {
                    mhandle: Some(NULL),
                    ..good
                },
            ),
            (
                "the place for the request is NULL",
                Group {
                    has_request: false,
                    ..good
                },
            ),
        ] {
            group.assert_invalid(table, words);
        }
        let (comm, data, mhandle, mut out) =
            (comms.0.as_ptr(), from.as_ptr().cast(), from.mhandle(), NULL);
        invalid! {
            "the array of tags is NULL" => table.irecv(good.comm, 1, &mut into.as_ptr().cast(), Some(&mut [LEN]), null_mut(), &mut into.mhandle(), &mut out);
            "isend failed: the communicator is NULL" => table.isend(NULL, data, LEN, 0, mhandle, &mut out);
            "outside their registration" => table.isend(comm, NULL, LEN, 0, mhandle, &mut out);
            "the memory handle is NULL" => table.isend(comm, data, LEN, 0, NULL, &mut out);
            "the place for the request is NULL" => table.isend(comm, data, LEN, 0, mhandle, null_mut());
            "test failed: the request is NULL" => table.test(NULL, &mut 0, &mut 0);
            "the place for the answer is NULL" => table.test(comm, null_mut(), &mut 0);
        }
        Ok(())
    });
}

/// NCCL cleans up even what it failed to make, and skips the rest of its clean-up after an error.
#[test]
fn closing_null_succeeds() {
    with_scene(&Version::ALL, |Scene { table, comms, .. }| {
        // SAFETY: each pointer is null or to a live object.
        unsafe {
            table.close_send(NULL)?;
            table.close_recv(NULL)?;
            table.close_listen(NULL)?;
            table.dereg_mr(comms.0.as_ptr(), NULL)?;
            table.dereg_mr(NULL, NULL)
        }
    });
}

#[test]
fn an_object_of_the_wrong_kind_is_refused() {
    with_scene(&[Version::V12], |scene| {
        let (table, listener, comms, from) =
            (&scene.table, &scene.listener, &scene.comms, &scene.from);
        let (sender, receiver, listener) = (comms.0.as_ptr(), comms.1.as_ptr(), listener.as_ptr());
        let (data, mhandle, mut out) = (from.as_ptr().cast(), from.mhandle(), NULL);
        let mut handle = [0_u8; HANDLE_BYTES];
        invalid! {
            "the context is not one" => table.listen(sender, 0, handle.as_mut_ptr().cast(), &mut out);
            "the context is not one" => table.finalize(listener);
            "the listener is not one" => table.accept(receiver, &mut out);
            "the listener is not one" => table.close_listen(scene.context.as_ptr());
            "the communicator is not one" => table.reg_mr(listener, data, LEN, PtrKind::HOST, &mut out);
            "the communicator is not one" => table.isend(data, data, LEN, 0, mhandle, &mut out);
            "the communicator is not one" => table.close_send(mhandle);
            "the send communicator is not one" => table.isend(receiver, data, LEN, 0, mhandle, &mut out);
            "the send communicator is not one" => table.close_send(receiver);
            "the receive communicator is not one" => table.close_recv(sender);
            "the memory handle is not one" => table.isend(sender, data, LEN, 0, sender, &mut out);
            "the memory handle is not one" => table.dereg_mr(sender, listener);
            "the request is not one" => table.test(data, &mut 0, &mut 0);
            "the request is not in flight" => table.test(sender, &mut 0, &mut 0);
        }
        Group {
            comm: sender,
            ..Group::good(scene)
        }
        .assert_invalid(table, "the receive communicator is not one");
        Ok(())
    });
}

#[test]
fn a_memory_handle_that_was_just_closed_is_refused_and_then_serves_another_range() {
    with_scene(
        &[Version::V12],
        |Scene {
             table, comms, from, ..
         }| {
            let (comm, data) = (comms.0.as_ptr(), from.as_ptr().cast::<c_void>());
            let (mut first, mut second, mut out) = (NULL, NULL, NULL);
            // SAFETY: the range is in a live buffer.
            unsafe {
                table.reg_mr(comm, data, LEN, PtrKind::HOST, &mut first)?;
                table.dereg_mr(comm, first)?;
            }
            invalid! {
                "the memory handle is not one" => table.dereg_mr(comm, first);
                "the memory handle is not one" => table.isend(comm, data, LEN, 0, first, &mut out);
            }
            // SAFETY: as above.
            unsafe { table.reg_mr(comm, data, 8, PtrKind::HOST, &mut second) }?;
            assert_eq!(second, first);
            invalid! {
                "regist" => table.isend(comm, data, LEN, 0, second, &mut out);
            }
            // SAFETY: it is live.
            unsafe { table.dereg_mr(comm, second) }
        },
    );
}

#[test]
fn numbers_out_of_range_are_refused() {
    with_scene(&Version::ALL, |scene| {
        let (table, context, listener, comms, from) = (
            &scene.table,
            &scene.context,
            &scene.listener,
            &scene.comms,
            &scene.from,
        );
        for device in [-1, c_int::MIN, 1, c_int::MAX] {
            let (code, number) = (ResultCode::INVALID_ARGUMENT, &device.to_string());
            assert_refused(code, number, || context.properties(device));
            assert_refused(code, number, || context.listen(device));
            assert_refused(code, number, || {
                context.connector(device, listener.handle()).connect()
            });
        }
        let good = Group::good(scene);
        for count in [c_int::MIN, -1, 0, 9, c_int::MAX] {
            Group { count, ..good }.assert_invalid(table, &format!("must be 1 to 8, is {count}"));
        }
        let (into, past_the_end) = (&scene.into, scene.into.as_ptr().wrapping_add(LEN).cast());
        Group {
            data: Some(past_the_end),
            ..good
        }
        .assert_invalid(table, "outside their registration");
        let (comm, data, mut out) = (comms.0.as_ptr(), from.as_ptr().cast(), NULL);
        invalid! {
            "outside their registration" => table.isend(comm, data, LEN + 1, 0, from.mhandle(), &mut out);
            "outside their registration" => table.irecv(good.comm, 1, &mut into.as_ptr().cast(), Some(&mut [c_int::MAX as usize]), &mut 0, &mut into.mhandle(), &mut out);
            "CUDA memory" => table.reg_mr(comm, data, LEN, PtrKind::CUDA, &mut out);
            "must be host (1) or CUDA (2)" => table.reg_mr(comm, data, LEN, PtrKind::empty(), &mut out);
            "descriptor is -1" => table.reg_mr_dma_buf(comm, data, LEN, PtrKind::HOST, 0, -1, &mut out);
        }
        if table.version() >= Version::V9 {
            invalid! {
                "cannot register" => table.reg_mr(comm, data, usize::MAX, PtrKind::HOST, &mut out);
                "outside their registration" => table.isend(comm, data, usize::MAX, 0, from.mhandle(), &mut out);
            }
        }
        Ok(())
    });
}

#[test]
fn negative_sizes_are_refused_where_the_abi_allows_them() {
    with_scene(
        &[Version::V7],
        |Scene {
             table,
             comms,
             from,
             into,
             ..
         }| {
            let Table::V7(net) = table else {
                unreachable!()
            };
            let (sender, receiver, mut out) = (comms.0.as_ptr(), comms.1.as_ptr(), NULL);
            let (mut data, mut mhandle) = (into.as_ptr().cast(), into.mhandle());
            let failure = |code| {
                Err::<(), _>(Error::Call {
                    call: "the call",
                    code,
                    warning: None,
                })
            };
            invalid! {
                "regMr failed: a size is -1" => failure(net.reg_mr.unwrap()(sender, data, -1, PtrKind::HOST, &mut out));
                "isend failed: a size is -2" => failure(net.isend.unwrap()(sender, from.as_ptr().cast(), -2, 0, from.mhandle(), &mut out));
                "irecv failed: a size is -3" => failure(net.irecv.unwrap()(receiver, 1, &mut data, &mut -3, &mut 0, &mut mhandle, &mut out));
                "iflush failed: a size is -4" => table.iflush(receiver, 1, &mut data, &mut -4, &mut mhandle, &mut out);
            }
            Ok(())
        },
    );
}
