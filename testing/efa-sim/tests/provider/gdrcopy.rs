//! The pretend GDRCopy. The library has its calls under any name.

use std::ptr::null_mut;

use libc::{EAGAIN, EINVAL};

use crate::client::{ANY, introduce};
use crate::cuda::{allocate, cu, cu_get, download, enter, upload};
use crate::gpu::node;
use crate::instant::INSTANT;
use crate::process::{is_caught, passes};

const PAGE: usize = 64 << 10;
const MIB: usize = 1 << 20;
const INVALID: u32 = EINVAL as u32;

fn open() -> usize {
    // SAFETY: this is its type in `gdrapi.h`.
    unsafe { crate::cuda::DRIVER.get::<extern "C" fn() -> usize>(b"gdr_open") }.unwrap()()
}

fn pin(session: usize, start: *mut u8, len: usize) -> Result<usize, u32> {
    let mut handle = 0_usize;
    match cu!(gdr_pin_buffer(
        session,
        start,
        len,
        0_u64,
        0,
        &raw mut handle
    )) {
        0 => Ok(handle),
        errno => Err(errno),
    }
}

/// The GPU page that holds `start`, mapped.
struct Mapped {
    session: usize,
    handle: usize,
    page: *mut u8,
    /// Where `start` is in the mapping.
    start: *mut u8,
}

impl Mapped {
    fn at(start: *mut u8) -> Self {
        let (session, offset, mut page) = (open(), start.addr() % PAGE, null_mut::<u8>());
        let handle = pin(session, start.wrapping_sub(offset), PAGE).unwrap();
        assert_eq!(cu!(gdr_map(session, handle, &raw mut page, PAGE)), 0);
        let start = page.wrapping_add(offset);
        Self {
            session,
            handle,
            page,
            start,
        }
    }

    fn store(&self, offset: usize, byte: u8) -> u32 {
        let to = self.start.wrapping_add(offset);
        cu!(gdr_copy_to_mapping(
            self.handle,
            to,
            &raw const byte,
            1_usize
        ))
    }

    fn load(&self) -> [u8; 2] {
        let mut bytes = [9; 2];
        assert_eq!(
            cu!(gdr_copy_from_mapping(
                self.handle,
                &raw mut bytes,
                self.start,
                2_usize
            )),
            0
        );
        bytes
    }
}

#[test]
fn copies_show_at_once_and_flush_no_write_of_a_nic() {
    passes(&[], || {
        let (here, there) = introduce(node(0), node(1));
        let (target, room) = (there.gpu_memory(0, 2), here.memory(2, ANY));
        assert_eq!(here.end(here.write(room.first(1).fill(1), target, None)), 0);
        let mapped = Mapped::at(target.start);
        assert_eq!((mapped.store(1, 1), mapped.load()), (0, [0, 1]));
        assert_eq!(download(target.start, 2), [0, 1]);
        assert_eq!(here.end(here.read(room, target)), 0);
        assert!(room.is_all(1));
        assert_eq!(mapped.load(), [1, 1]);
    });
    passes(&[INSTANT], || {
        let start = node(0).gpu_memory(0, 2).start;
        upload(start, &[4, 5]);
        let mapped = Mapped::at(start);
        assert_eq!((mapped.store(0, 6), mapped.load()), (0, [6, 5]));
    });
}

#[test]
fn a_pin_takes_whole_pages_of_one_allocation_and_maps_once_if_it_starts_a_page() {
    passes(&[], || {
        enter(0);
        let (session, start, next) = (open(), allocate(MIB).unwrap(), allocate(MIB).unwrap());
        assert_eq!(start.wrapping_add(MIB), next);
        assert_eq!(pin(session, start, MIB + 1), Err(INVALID));
        assert_eq!(pin(session, [0].as_mut_ptr(), 1), Err(INVALID));
        let (mut handle, mut mapping) = (0_usize, 0_usize);
        for (flags, errno) in [(1, INVALID), (0, 0)] {
            assert_eq!(
                cu!(gdr_pin_buffer_v2(
                    session,
                    start,
                    PAGE,
                    flags,
                    &raw mut handle
                )),
                errno
            );
        }
        let mut map =
            |handle, len: usize| cu!(gdr_map_v2(session, handle, &raw mut mapping, len, 0));
        assert_eq!(
            [PAGE + 1, PAGE, PAGE].map(|len| map(handle, len)),
            [INVALID, 0, EAGAIN as u32]
        );
        let astride = pin(session, start.wrapping_add(PAGE - 1), 2).unwrap();
        assert_eq!(map(astride, PAGE), INVALID);

        let mut info = [0_usize; 6];
        assert_eq!(cu!(gdr_get_info(session, astride, &raw mut info)), 0);
        assert_eq!([info[0], info[1], info[4]], [start.addr(), 2 * PAGE, 0]);
        assert_eq!(cu!(gdr_get_info_v2(session, handle, &raw mut info)), 0);
        assert_eq!(
            [info[2] as u32, (info[4] >> 32) as u32, info[5] as u32],
            [PAGE as u32, 0b11, 1]
        );

        let it = Mapped::at(next);
        let unmap = || cu!(gdr_unmap(it.session, it.handle, it.page, PAGE));
        assert_eq!([unmap(), unmap(), it.store(0, 1)], [0, INVALID, INVALID]);
    });
}

#[test]
fn late_and_stray_copies_are_caught() {
    type Mistake = fn(&Mapped, *mut u8) -> u32;
    let mistakes: [(&str, Mistake); 5] = [
        ("a GDRCopy handle", |it, _| {
            cu!(gdr_unpin_buffer(it.session, it.handle))
        }),
        ("a GDRCopy handle", |it, _| cu!(gdr_close(it.session))),
        ("a copy reached", |_, start| {
            cu!(cuMemFree_v2(start)) + u32::from(allocate(8) != Ok(start))
        }),
        ("a copy reached", |it, _| it.store(8, 1)),
        ("a copy was not", |it, _| it.store(PAGE, 1)),
    ];
    for (words, mistake) in mistakes {
        is_caught(&format!("point 20: {words}"), &[], || {
            enter(0);
            let start = allocate(8).unwrap();
            let mapped = Mapped::at(start);
            assert_eq!(mistake(&mapped, start), 0);
            mapped.store(0, 1);
        });
    }
}

#[test]
fn the_library_and_the_driver_can_be_old_and_the_driver_missing() {
    passes(&[("GDRAPI", "2.6"), ("GDRDRV", "2.4")], || {
        let [mut major, mut minor] = [0, 0];
        cu!(gdr_runtime_get_version(&raw mut major, &raw mut minor));
        assert_eq!((major, minor), (2, 6));
        assert_eq!(
            cu!(gdr_driver_get_version(
                open(),
                &raw mut major,
                &raw mut minor
            )),
            0
        );
        assert_eq!((major, minor), (2, 4));
    });
    for driver in ["none", "1.3"] {
        passes(&[("GDRDRV", driver)], || assert_eq!(open(), 0));
    }
    is_caught("point 20: this version", &[("GDRAPI", "2.4")], || {
        cu!(gdr_pin_buffer_v2(
            open(),
            PAGE,
            PAGE,
            0,
            null_mut::<usize>()
        ));
    });
}

#[test]
fn the_driver_tells_what_a_client_asks_before_it_pins() {
    passes(&[], || {
        enter(3);
        let (start, len) = (allocate(8).unwrap(), 2 * MIB);
        for (address, expected) in [(start.wrapping_sub(1), [2, 3]), ([0].as_mut_ptr(), [0, 0])] {
            let ([mut kind, mut device], which) = ([9, 9], [2, 9]);
            let outs = [&raw mut kind, &raw mut device];
            assert_eq!(
                cu!(cuPointerGetAttributes(
                    2,
                    which.as_ptr(),
                    outs.as_ptr(),
                    address
                )),
                0
            );
            assert_eq!([kind, device], expected);
        }
        assert_eq!(cu_get!(cuMemRetainAllocationHandle::<u64>(start)), Err(1));

        let properties: [u64; 4] = [1, 3 << 32 | 1, 0, 0];
        let handle = cu_get!(cuMemCreate::<u64>(len, properties.as_ptr(), 0_u64)).unwrap();
        let start = cu_get!(cuMemAddressReserve::<*mut u8>(len, 0_usize, 0_usize, 0_u64)).unwrap();
        assert_eq!(cu!(cuMemMap(start, len, 0_usize, handle, 0_u64)), 0);
        let handle = cu_get!(cuMemRetainAllocationHandle::<u64>(start)).unwrap();
        let told = cu_get!(cuMemGetAllocationPropertiesFromHandle::<[u64; 4]>(handle));
        assert_eq!(told, Ok(properties));
        assert_eq!(cu!(cuMemsetD8_v2(start, 7_u8, 1_usize)), 0);
        assert_eq!(Mapped::at(start).load(), [7, 0]);
    });
}
