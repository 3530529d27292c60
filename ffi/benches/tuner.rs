//! How long `getCollInfo` takes with a table of 1,000 rows, called through NCCL's table.
//!
//! Each call is about another size, and includes filling the costs as NCCL does.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::{env, fs};

use criterion::Criterion;
use multirail::tuning::{Algorithm, Cells, Collective, Protocol};
use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::tuner::TunerV4;
use nccl_net_multirail as _;

const ROWS: usize = 1000;
const STEP_BYTES: usize = 4096;

unsafe extern "C" {
    safe static ncclTunerPlugin_v4: TunerV4;
}

fn measure(criterion: &mut Criterion, name: &str, row: impl Fn(usize) -> String) {
    let table = tempfile::NamedTempFile::new().unwrap();
    fs::write(&table, String::from_iter((0..ROWS).map(row))).unwrap();
    let (tuner, mut context) = (ncclTunerPlugin_v4, null_mut());
    // SAFETY: there is no other thread, and the pointer is valid.
    unsafe {
        env::set_var("MULTIRAIL_TUNING", table.path());
        assert_eq!(
            tuner.init.unwrap()(32, 4, None, &raw mut context),
            ResultCode::SUCCESS
        );
    }
    let (get_coll_info, collective) =
        (tuner.get_coll_info.unwrap(), Collective::AllReduce as c_int);
    let (mut random, offered) = (fastrand::Rng::with_seed(1), Cells::SIMPLE.to_costs());
    criterion.bench_function(&format!("getCollInfo/{name}"), |bencher| {
        bencher.iter(|| {
            let (bytes, mut costs, mut channels) = (random.usize(..ROWS * STEP_BYTES), offered, 0);
            // SAFETY: the context is open, and the pointers are valid.
            _ = unsafe {
                get_coll_info(
                    context,
                    collective,
                    bytes,
                    1,
                    costs.as_mut_ptr(),
                    7,
                    3,
                    0,
                    &raw mut channels,
                )
            };
            assert_eq!(channels, 4);
        });
    });
    // SAFETY: the context is not used again.
    _ = unsafe { tuner.finalize.unwrap()(context) };
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    measure(&mut criterion, "side by side", |row| {
        let least = row * STEP_BYTES;
        format!(
            "allreduce,{least},{},ring,simple,4,4,32\n",
            least + STEP_BYTES - 1
        )
    });
    // All but the last overlap, and are for many groupings, but name a protocol that is excluded.
    measure(&mut criterion, "overlapping", |row| {
        let (algorithm, protocol) = (Algorithm::ALL[row % 7], Protocol::ALL[row % 2]);
        let (least, pipe_ops) = (row * STEP_BYTES, [-1, 1, row as i32][row % 3]);
        match row == ROWS - 1 {
            true => "allreduce,0,-1,ring,simple,4,-1,-1\n".into(),
            false => format!("allreduce,{least},-1,{algorithm},{protocol},8,-1,-1,{pipe_ops}\n"),
        }
    });
    criterion.final_summary();
}
