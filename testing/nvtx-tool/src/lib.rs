//! Takes NVTX calls as a profiler would, once `NVTX_INJECTION64_PATH` names this library.
//!
//! It adds a line to the file `NVTX_TOOL_LOG` for each mark, and for each range as it ends:
//! `mark` or `range`, the domain, the category, the message and the payload, between tabs.
//! It trusts its caller to keep NVTX's contract.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

/// Domains and registered strings are both named by a handle of this type.
type Text = &'static String;

#[repr(C)]
struct Attributes {
    _version_and_size: u32,
    category: u32,
    _colour_and_types: [u32; 4],
    payload: u32,
    _rest_of_payload: u32,
    _message_type: u32,
    message: Text,
}

/// NVTX's table of callbacks.
#[repr(C)]
#[derive(Debug)]
pub struct Callbacks {
    _size: usize,
    functions_of: unsafe extern "C" fn(c_int, &mut *mut *mut *const (), &mut c_uint) -> c_int,
}

static CATEGORIES: Mutex<BTreeMap<u32, Text>> = Mutex::new(BTreeMap::new());

fn describe(domain: Text, it: &Attributes) -> String {
    let category = CATEGORIES.lock().unwrap()[&it.category];
    format!("{domain}\t{category}\t{}\t{}\n", it.message, it.payload)
}

fn log(line: String) {
    let path = env::var_os("NVTX_TOOL_LOG").unwrap();
    let file = File::options().append(true).create(true).open(path);
    file.unwrap().write_all(line.as_bytes()).unwrap();
}

extern "C" fn mark(domain: Text, attributes: &Attributes) {
    log(format!("mark\t{}", describe(domain, attributes)));
}

#[expect(clippy::box_collection, reason = "a range's id is one word")]
extern "C" fn start_range(domain: Text, attributes: &Attributes) -> Box<String> {
    Box::new(describe(domain, attributes))
}

#[expect(clippy::box_collection, reason = "a range's id is one word")]
extern "C" fn end_range(_: Text, range: Box<String>) {
    log(format!("range\t{range}"));
}

extern "C" fn keep(text: *const c_char) -> Text {
    // SAFETY: NVTX passes C strings.
    Box::leak(Box::new(
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into(),
    ))
}

extern "C" fn register_string(_: Text, text: *const c_char) -> Text {
    keep(text)
}

extern "C" fn name_category(_: Text, category: u32, name: *const c_char) {
    CATEGORIES.lock().unwrap().insert(category, keep(name));
}

/// Puts this tool's functions into the caller's table.
///
/// # Safety
///
/// NVTX calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(
    table: extern "C" fn(u32) -> &'static Callbacks,
) -> c_int {
    const CALLBACKS: u32 = 1;
    const DOMAIN_FUNCTIONS: c_int = 5;
    let ours = [
        (1, mark as *const ()),
        (2, start_range as _),
        (3, end_range as _),
        (8, name_category as _),
        (10, register_string as _),
        (12, keep as _),
    ];
    let (mut places, mut count) = (std::ptr::null_mut(), 0);
    // SAFETY: that module's table points to a place for each of these functions, by number.
    unsafe {
        (table(CALLBACKS).functions_of)(DOMAIN_FUNCTIONS, &mut places, &mut count);
        for (number, function) in ours {
            **places.add(number) = function;
        }
    }
    1
}
