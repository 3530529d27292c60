//! GPU memory, and the pretend driver.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use libfabric_sys::bindgen as sys;

use crate::client::{ANY, Memory, Node, context, introduce, offer, offers, until};
use crate::cuda::{allocate, cu, cu_get, download, enter, export, upload};
use crate::instant::INSTANT;
use crate::process::{EFA, is_caught, passes, put};

const MIB: usize = 1 << 20;
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;
const STREAM: usize = 2;

fn gpu_offer() -> Result<*mut sys::fi_info, u32> {
    offer(|hints| hints.caps |= sys::FI_HMEM)
}

pub(crate) fn node(nic: usize) -> Node {
    Node::on(offers(gpu_offer().unwrap())[nic], 0)
}

fn as_gpu(device: i32) -> impl Fn(&mut sys::fi_mr_attr) {
    move |it| (it.iface, it.device.cuda) = (sys::fi_hmem_iface_FI_HMEM_CUDA, device)
}

impl Node {
    pub(crate) fn gpu_memory(self, device: i32, len: usize) -> Memory {
        enter(device);
        (self.register_with(allocate(len).unwrap(), len, 0, as_gpu(device))).unwrap()
    }

    /// Registers 8 bytes of device 0, which the client believes to be at `start`.
    fn import(self, start: *mut u8, dmabuf: sys::fi_mr_dmabuf) -> Result<Memory, u32> {
        self.register_with(start, 8, sys::FI_MR_DMABUF, |attributes| {
            as_gpu(0)(attributes);
            attributes.__bindgen_anon_1.dmabuf = &dmabuf;
        })
    }

    /// Another endpoint on its NIC, which has itself in slot 0.
    fn loopback(self) -> Self {
        let node = Self::on(self.info, 0);
        node.insert(node.name());
        node
    }

    pub(crate) fn flush(self, device: i32) {
        let node = self.loopback();
        let posted = node.read(node.memory(1, ANY), node.gpu_memory(device, 1));
        assert_eq!(node.end(posted), 0);
    }
}

fn seen(memory: Memory) -> Vec<u8> {
    download(memory.start, memory.len)
}

#[test]
fn the_instant_path_takes_any_memory_for_a_gpus_and_copies_none_of_the_pretend_gpus() {
    passes(&[INSTANT], || {
        let (here, there) = introduce(node(0), node(1));
        let register = |start| here.register_with(start, 8, 0, as_gpu(0)).err();
        assert_eq!(register(here.memory(8, ANY).start), None);
        enter(0);
        let base = allocate(MIB).unwrap();
        let dmabuf = sys::fi_mr_dmabuf {
            fd: export(base, MIB).unwrap(),
            offset: 0,
            len: 8,
            base_addr: base.cast(),
        };
        let target = there.import(base, dmabuf).unwrap();
        let before = download(target.start, 8);
        let source = here.memory(8, ANY).fill(before[0] ^ 1);
        assert_eq!(here.end(here.write(source, target, None)), 0);
        assert_eq!(download(target.start, 8), before);
    });
}

#[test]
fn gpu_writes_are_hidden_until_their_nic_reads_their_gpu() {
    passes(&[], || {
        let (here, there) = introduce(node(0), node(1));
        let target = there.gpu_memory(1, 8);
        assert_eq!(
            here.end(here.write(here.memory(8, ANY).fill(1), target, None)),
            0
        );
        here.flush(1);
        there.flush(0);
        let own = there.loopback();
        assert_eq!(own.end(own.read(own.memory(1, ANY), own.memory(1, ANY))), 0);
        let room = here.memory(8, ANY);
        assert_eq!(here.end(here.read(room.first(0), target)), 0);
        assert_eq!(seen(target), [0; 8]);
        there.flush(1);
        assert_eq!(seen(target), [1; 8]);

        assert_eq!(here.end(here.write(room.fill(2), target, None)), 0);
        assert_eq!(seen(target), [1; 8]);
        assert_eq!(here.end(here.read(room.first(1), target)), 0);
        assert_eq!(seen(target), [2; 8]);
    });
}

#[test]
fn gpu_writes_show_unflushed_if_their_nic_is_wholly_dead() {
    passes(&[], || {
        let land = |nic| {
            let (here, there) = introduce(node(0), node(nic));
            let target = there.gpu_memory(0, 8);
            assert_eq!(
                here.end(here.write(here.memory(8, ANY).fill(1), target, None)),
                0
            );
            target
        };
        let (dead, cut_off) = (land(1), land(2));
        put("cuts", "1:0:requests:both:self:silent,2:0:requests:both");
        until(|| seen(dead) == [1; 8]);
        thread::sleep(Duration::from_millis(1));
        assert_eq!(seen(cut_off), [0; 8]);
        node(2).flush(0);
        assert_eq!(seen(cut_off), [1; 8]);
    });
}

#[test]
fn gpu_writes_need_only_time_from_a_failed_self_read_until_a_good_one() {
    passes(&[], || {
        let (here, there) = introduce(node(0), node(1));
        let (own, target) = (there.loopback(), there.gpu_memory(0, 1));
        let shows_in_time = |byte| {
            assert_eq!(
                here.end(here.write(here.memory(1, ANY).fill(byte), target, None)),
                0
            );
            thread::sleep(Duration::from_millis(1));
            seen(target) == [byte]
        };
        assert!(!shows_in_time(1));
        // The region is another domain's.
        assert_eq!(own.end(own.read(own.memory(1, ANY), target)), 7);
        assert_eq!(seen(target), [1]);
        assert!(shows_in_time(2));
        there.flush(0);
        assert!(!shows_in_time(3));
    });
}

#[test]
fn gpu_flushes_cover_earlier_writes_only_and_once_complete() {
    passes(&[], || {
        let node = node(0).loopback();
        let other = node.loopback();
        let (early, late) = (node.gpu_memory(0, 1), other.gpu_memory(0, 1));
        assert_eq!(node.end(node.read(early, node.memory(1, ANY).fill(1))), 0);
        assert_eq!(node.read(node.memory(1, ANY), early), 0);
        node.await_entry();
        assert_eq!(other.end(other.read(late, other.memory(1, ANY).fill(2))), 0);
        assert_eq!(seen(early), [0]);
        node.next().unwrap();
        assert_eq!([seen(early), seen(late)], [[1], [0]]);
    });
}

#[test]
fn gpu_receives_show_after_the_drivers_flush_or_at_once_on_hopper() {
    for (hide, unflushed) in [("true", [0; 3]), ("false", [1, 2, 3])] {
        passes(&[("HIDE_GPU_WRITES", hide)], || {
            let (here, there) = introduce(node(0), node(0));
            let (message, room) = (here.gpu_memory(0, 3), there.gpu_memory(0, 3));
            upload(message.start, &[1, 2, 3]);
            assert_eq!(here.send(message), 0);
            assert_eq!(there.end(there.receive(room, context())), 0);
            assert_eq!(seen(room), unflushed);
            assert_eq!(cu!(cuFlushGPUDirectRDMAWrites(0, 100)), 0);
            assert_eq!(seen(room), [1, 2, 3]);
        });
    }
}

#[test]
fn gpu_messages_on_efa_need_a_flush_that_avoids_shared_memory() {
    passes(&[EFA], || {
        let (here, there) = introduce(node(0), node(0));
        let (message, room) = (here.gpu_memory(0, MIB), there.gpu_memory(0, MIB));
        upload(message.start, &vec![1; MIB]);
        assert_eq!((here.send(message), there.receive(room, context())), (0, 0));
        there.next_with(here).unwrap();
        there.flush(0);
        assert!(!seen(room).contains(&1));
        let option = sys::FI_OPT_SHARED_MEMORY_PERMITTED as i32;
        let own = node(0).with_option(option, false).unwrap();
        own.insert(own.name());
        assert_eq!(
            own.end(own.read(own.memory(1, ANY), own.gpu_memory(0, 1))),
            0
        );
        assert!(!seen(room).contains(&0));
    });
}

#[test]
fn gpu_memory_registers_only_as_what_it_is() {
    passes(&[], || {
        enter(1);
        let (start, node) = (allocate(8).unwrap(), node(0));
        let register = |node: Node, start, device| node.register_with(start, 8, 0, as_gpu(device));
        assert!(register(node, start, 1).is_ok());
        assert_eq!(register(node, start, 0).err(), Some(sys::FI_EINVAL));
        for refused in [
            node.register(start, 8, ANY),
            register(node, node.memory(8, ANY).start, 1),
            register(Node::open(0, 0), start, 1),
        ] {
            assert_eq!(refused.err(), Some(sys::FI_EFAULT));
        }
    });
}

#[test]
fn gpu_settings_decide_the_ways_of_registering() {
    let ways = [
        ("peermem", true, false),
        ("dmabuf", false, true),
        ("none", false, false),
    ];
    for (setting, by_address, by_dmabuf) in ways {
        passes(&[("GPU", setting)], || {
            enter(0);
            let is_direct = by_address || by_dmabuf;
            let says = |attribute| cu_get!(cuDeviceGetAttribute::<i32>(attribute, 0)) == Ok(1);
            assert_eq!([116, 117, 124].map(says), [is_direct, is_direct, by_dmabuf]);
            assert_eq!(gpu_offer().is_ok(), is_direct);
            let node = gpu_offer().map_or_else(|_| Node::open(0, 0), |it| Node::on(it, 0));
            let start = allocate(MIB).unwrap();
            assert_eq!(
                node.register_with(start, 8, 0, as_gpu(0)).is_ok(),
                by_address
            );
            assert_eq!(export(start, MIB).is_ok(), by_dmabuf);
        });
    }
}

#[test]
fn gpu_dmabufs_start_at_base_plus_offset_and_outlive_their_descriptor() {
    passes(&[("HIDE_GPU_WRITES", "false")], || {
        enter(0);
        let (node, base) = (node(0).loopback(), allocate(MIB).unwrap());
        let start = base.wrapping_add(100);
        assert_eq!(export(start, MIB / 2), Err(1), "it does not start a page");
        let fd = export(base, MIB).unwrap();
        let dmabuf = |base: *mut u8, offset| sys::fi_mr_dmabuf {
            fd,
            offset,
            len: 8,
            base_addr: base.cast(),
        };
        let right = node.import(start, dmabuf(base, 100)).unwrap();
        let misplaced = node.import(start, dmabuf(start, 100)).unwrap();
        assert_eq!(
            node.import(start, dmabuf(base, MIB as u64)).err(),
            Some(sys::FI_EINVAL)
        );
        // SAFETY: the descriptor is ours.
        unsafe { libc::close(fd) };
        assert_eq!(
            node.import(start, dmabuf(base, 100)).err(),
            Some(sys::FI_EBADF)
        );
        let source = node.memory(8, ANY).fill(1);
        assert_eq!(node.end(node.write(source, misplaced, None)), 7);
        assert_eq!(node.end(node.write(source, right, None)), 0);
        assert_eq!(seen(right), [1; 8]);
    });
}

#[test]
fn gpu_memory_is_not_for_the_cpu() {
    is_caught("point 17: the CPU touched", &[], || {
        node(0).gpu_memory(0, 1).fill(1);
    });
    is_caught("point 17: the provider's CPU", &[], || {
        let node = node(0).loopback();
        let inject = |message| node.send_with(message, 1, sys::FI_INJECT, null_mut());
        let message = node.gpu_memory(0, 1);
        assert_eq!(inject(message), -(sys::FI_EOPNOTSUPP as isize));
        inject(Memory {
            descriptor: null_mut(),
            ..message
        });
    });
}

#[test]
fn gpu_memory_freed_under_a_registration_is_caught_though_its_address_is_back() {
    is_caught("point 16: GPU memory was freed", &[], || {
        let node = node(0).loopback();
        let stale = node.gpu_memory(0, 8);
        assert_eq!(cu!(cuMemFree_v2(stale.start)), 0);
        assert_eq!(allocate(8), Ok(stale.start));
        node.end(node.write(node.memory(8, ANY), stale, None));
    });
}

#[test]
fn driver_contexts_belong_to_threads() {
    passes(&[], || {
        assert_eq!(cu_get!(cuDeviceGetCount::<i32>()), Err(3));
        let (second, first) = (enter(1), enter(0));
        assert_eq!(
            thread::spawn(|| allocate(1).err()).join().unwrap(),
            Some(201)
        );
        assert_eq!(cu!(cuCtxPushCurrent_v2(second)), 0);
        let start = allocate(1).unwrap();
        assert_eq!(cu_get!(cuCtxPopCurrent_v2::<usize>()), Ok(second));
        assert_eq!(cu_get!(cuCtxGetCurrent::<usize>()), Ok(first));
        assert_eq!(
            cu_get!(cuPointerGetAttribute::<usize>(1, start)),
            Ok(second)
        );
        let owner = |start: *const u8| cu_get!(cuPointerGetAttribute::<i32>(9, start));
        assert_eq!([owner(start), owner(&0)], [Ok(1), Err(1)]);
        assert_eq!(cu!(cuDevicePrimaryCtxRelease_v2(1)), 0);
        assert_eq!(owner(start), Err(1), "it went with its context");

        let mut name: *const c_char = std::ptr::null();
        assert_eq!(cu!(cuGetErrorName(201, &raw mut name)), 0);
        // SAFETY: the driver has set it.
        let name = unsafe { CStr::from_ptr(name) };
        assert_eq!(name, c"CUDA_ERROR_INVALID_CONTEXT");
    });
}

#[test]
fn driver_calls_that_would_invalidate_a_capture_are_caught() {
    let allocate_during_capture = |mut mode: u32| {
        enter(0);
        assert_eq!(cu!(cuStreamBeginCapture_v2(STREAM, GLOBAL)), 0);
        let other = thread::spawn(move || {
            enter(0);
            assert_eq!(cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode)), 0);
            assert_eq!(mode, GLOBAL);
            allocate(1).unwrap();
        });
        other.join().unwrap();
        assert_eq!(cu!(cuStreamEndCapture(STREAM, &mut 0_usize)), 0);
        allocate(1).unwrap();
    };
    passes(&[], || allocate_during_capture(RELAXED));
    is_caught("point 17: cuMemAlloc", &[], || {
        allocate_during_capture(GLOBAL)
    });
}

#[test]
fn gpu_memory_is_still_watched_after_another_handler_has_taken_a_signal() {
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: i32) {
        // A second call would be for the GPU's address, and would repeat for ever.
        assert!(!WAS_CALLED.swap(true, Ordering::Relaxed));
    }
    is_caught("point 17: the CPU touched", &[], || {
        // SAFETY: the handler is fit for a signal. The read faults, which ends the process.
        unsafe {
            libc::signal(libc::SIGSEGV, note as *const () as usize);
            enter(0);
            let start = allocate(1).unwrap();
            libc::raise(libc::SIGSEGV);
            assert!(WAS_CALLED.load(Ordering::Relaxed));
            start.read_volatile();
        }
    });
}

#[test]
fn driver_mappings_lie_side_by_side_and_each_has_an_id_that_never_comes_back() {
    const BUFFER_ID: u32 = 7;
    const LEN: usize = 2 * MIB;
    passes(&[("HIDE_GPU_WRITES", "false")], || {
        enter(0);
        let first = cu_get!(cuMemAddressReserve::<*mut u8>(
            2 * LEN,
            0_usize,
            0_usize,
            0_u64
        ))
        .unwrap();
        let (second, properties) = (first.wrapping_add(LEN), [1, 0, 1, 0, 0, 0, 0, 0_i32]);
        let handle = cu_get!(cuMemCreate::<u64>(LEN, &raw const properties, 0_u64)).unwrap();
        let map = |start: *mut u8| cu!(cuMemMap(start, LEN, 0_usize, handle, 0_u64));
        let id = |start: *mut u8| cu_get!(cuPointerGetAttribute::<u64>(BUFFER_ID, start));
        let past_the_end = second.wrapping_add(LEN);
        assert_eq!([first, second, second, past_the_end].map(map), [0, 0, 1, 1]);
        let (mut len, inside) = (0_usize, second.wrapping_add(9));
        let start = cu_get!(cuMemGetAddressRange_v2::<*mut u8>(&raw mut len, inside));
        assert_eq!((start, len), (Ok(second), LEN));

        let node = node(0).loopback();
        let astride = node
            .register_with(second.wrapping_sub(4), 8, 0, as_gpu(0))
            .unwrap();
        assert_eq!(
            node.end(node.write(node.memory(8, ANY).fill(1), astride, None)),
            0
        );
        assert_eq!(seen(astride), [1; 8]);

        let before = [first, second].map(id);
        assert_eq!(
            (cu!(cuMemUnmap(second, LEN)), id(second), map(second)),
            (0, Err(1), 0)
        );
        assert!(id(first) == before[0] && !before.contains(&id(second)));
        assert_eq!(seen(astride), [1, 1, 1, 1, 0, 0, 0, 0]);
    });
}

#[test]
fn the_runtime_finds_the_newest_form_of_a_driver_call_and_a_missing_one_fails() {
    passes(&[], || {
        let find = |name: &CStr| {
            let mut function = None::<extern "C" fn(usize) -> u32>;
            let status = null_mut::<u32>();
            assert_eq!(
                cu!(cudaGetDriverEntryPoint(
                    name.as_ptr(),
                    &raw mut function,
                    0_u64,
                    status
                )),
                0
            );
            function.unwrap()
        };
        assert_eq!(find(c"cuMemFree")(0), 201, "it has no context");
        assert_eq!(find(c"cuCtxSetCurrent")(0), 0);
        assert_eq!(find(c"cuMemHostUnregister")(0), 801);
    });
}
