//! The tuner's entry points. Its context is a boxed [`CommTuner`], or null if it has no part.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each `unsafe`
//! block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::slice;

use multirail::nccl::{CommTuner, Failure, Result};
use multirail::tuning::{Choice, ChunkQuestion, Collective, Model, Question, Shape};
use multirail_nccl_abi::tuner::{Constants, NvlDomains, PROTOCOLS};
use multirail_nccl_abi::{Logger, ResultCode};

use crate::guard::guard;
use crate::logger;
use crate::pointers::{self, Out};

/// Before v5, NCCL has no `domains` or `constants`, and they are null.
pub(crate) unsafe extern "C" fn init(
    context: *mut *mut c_void,
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    logger: Option<Logger>,
    domains: *mut NvlDomains,
    constants: *mut Constants,
) -> ResultCode {
    guard("the tuner's init", || {
        logger::install(logger);
        // SAFETY: NCCL's promise.
        let (out, domains, constants) = unsafe {
            let out = Out::cleared(context, "the place for the context")?;
            (out, domains.as_ref(), constants.as_mut())
        };
        let count = |count: usize| u32::try_from(count).ok().filter(|&it| it != 0);
        let Some((nodes, ranks)) = count(nodes).zip(count(ranks)) else {
            let text = format!("a communicator cannot have {ranks} ranks on {nodes} nodes");
            return Err(Failure::argument(text));
        };
        let mut model = Model {
            comm_id,
            domains: domains.copied().unwrap_or_default(),
            constants: constants.as_deref().copied().unwrap_or_default(),
        };
        if let Some(tuner) = CommTuner::new(Shape { nodes, ranks }, &mut model)? {
            out.set(Box::into_raw(Box::new(tuner)).cast());
        }
        if let Some(constants) = constants {
            *constants = model.constants;
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn finalize(context: *mut c_void) -> ResultCode {
    guard("the tuner's finalize", || {
        if !context.is_null() {
            // SAFETY: by NCCL's promise it is a box that `init` made, and is not used again.
            drop(unsafe { Box::from_raw(context.cast::<CommTuner>()) });
        }
        Ok(())
    })
}

/// Runs the body of a question, unless the tuner has no part.
#[inline(always)]
unsafe fn answer(
    call: &'static str,
    context: *mut c_void,
    work: impl FnOnce(&CommTuner) -> Result,
) -> ResultCode {
    // SAFETY: NCCL's promise. Its questions about one communicator never overlap.
    let comm = unsafe { context.cast::<CommTuner>().as_ref() };
    guard(call, || comm.map_or(Ok(()), work))
}

/// `None` for a collective that we do not know.
fn question(
    collective: c_int,
    bytes: usize,
    pipe_ops: c_int,
    registered: c_int,
) -> Option<Question> {
    Some(Question {
        collective: Collective::from_number(collective)?,
        bytes: bytes as u64,
        pipe_ops: pipe_ops as u32,
        registered: registered != 0,
    })
}

fn set_channels(out: &Out<c_int>, choice: Choice) {
    if let Some(channels) = choice.channels {
        out.set(channels as c_int);
    }
}

pub(crate) unsafe extern "C" fn get_coll_info(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipe_ops: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    registered: c_int,
    channels: *mut c_int,
) -> ResultCode {
    let decide = |comm: &CommTuner| {
        let rows = pointers::unsigned(algorithms, "the number of algorithms")?;
        if protocols != PROTOCOLS as c_int {
            return Err(Failure::out_of_range("the number of protocols", protocols));
        }
        if costs.is_null() {
            return Err(Failure::null("the cost table"));
        }
        // SAFETY: NCCL's promise. Only this call uses the table meanwhile.
        let (costs, channels) = unsafe {
            let costs = slice::from_raw_parts_mut(costs, rows * PROTOCOLS);
            (costs, Out::new(channels, "the place for the channels")?)
        };
        let decision = comm.decide(question(collective, bytes, pipe_ops, registered), costs);
        decision.apply(costs);
        if let Some((_, choice)) = decision.choice {
            set_channels(&channels, choice);
        }
        Ok(())
    };
    // SAFETY: NCCL's promise.
    unsafe { answer("getCollInfo", context, decide) }
}

pub(crate) unsafe extern "C" fn get_coll_info_v2(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    _has_coll_net: c_int,
    has_nvls: c_int,
    pipe_ops: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> ResultCode {
    let choose = |comm: &CommTuner| {
        // SAFETY: NCCL's promise.
        let out = |place| unsafe { Out::new(place, "a place for the choice") };
        let (algorithm, protocol, channels) = (out(algorithm)?, out(protocol)?, out(channels)?);
        let question = question(collective, bytes, pipe_ops, 0);
        if let Some(choice) = question.and_then(|it| comm.choose_blindly(it, has_nvls != 0)) {
            algorithm.set(choice.algorithm as c_int);
            protocol.set(choice.protocol as c_int);
            set_channels(&channels, choice);
        }
        Ok(())
    };
    // SAFETY: NCCL's promise.
    unsafe { answer("getCollInfo", context, choose) }
}

pub(crate) unsafe extern "C" fn get_chunk_size(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    channels: c_int,
    chunk_bytes: *mut usize,
) -> ResultCode {
    let question = ChunkQuestion {
        collective,
        bytes,
        algorithm,
        protocol,
        channels,
    };
    // SAFETY: NCCL's promise.
    unsafe {
        answer("getChunkSize", context, |comm| {
            let proposed = pointers::read(chunk_bytes, "the chunk size")?;
            Out::new(chunk_bytes, "the chunk size")?.set(comm.chunk_bytes(question, proposed));
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::ptr::null_mut;
    use std::{env, fs};

    use super::*;

    #[test]
    fn no_answer_allocates() {
        let folder = tempfile::tempdir().unwrap();
        let (table, mock) = (folder.path().join("table"), folder.path().join("mock"));
        fs::write(&table, "allreduce,0,8,ring,simple,3,-1,-1").unwrap();
        // Once it is loaded, the loader finds it by this name.
        let flags = [
            "-shared",
            "-fPIC",
            "-Wl,-soname,libnccl-tuner-ofi.so",
            "../testing/mock-tuner.c",
            "-o",
        ];
        assert!(
            Command::new("cc")
                .args(flags)
                .arg(&mock)
                .status()
                .unwrap()
                .success()
        );
        let (mut context, mut channels, mut chunk_bytes) = (null_mut(), [0; 2], 0);
        // SAFETY: the only other test reads no variable, and all pointers are valid.
        unsafe {
            let _mock = libloading::Library::new(mock).unwrap();
            env::set_var("MULTIRAIL_TUNING", table);
            env::set_var("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge");
            let set_up = allocation_counter::measure(|| {
                _ = init(&raw mut context, 0, 32, 4, None, null_mut(), null_mut());
            });
            let answers = allocation_counter::measure(|| {
                for (bytes, channels) in [8, 1 << 30].into_iter().zip(&mut channels) {
                    _ = get_coll_info(
                        context,
                        4,
                        bytes,
                        1,
                        [1.0; 21].as_mut_ptr(),
                        7,
                        3,
                        0,
                        channels,
                    );
                }
                _ = get_chunk_size(context, 4, 4096, 0, 2, 2, &raw mut chunk_bytes);
            });
            _ = finalize(context);
            assert!(set_up.count_total > 0, "the counter is not counting");
            assert_eq!(answers.count_total, 0);
        }
        assert_eq!(
            (channels, chunk_bytes),
            ([3, 12], 2048),
            "both sources must have answered"
        );
    }
}
