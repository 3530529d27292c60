//! Table entries for what is not simulated, by their number of arguments.

use libfabric_sys::bindgen as sys;

macro_rules! define {
    ($($name:ident($($argument:ident)*))*) => {$(
        pub(super) extern "C" fn $name<$($argument,)* R: From<i16>>($(_: $argument),*) -> R {
            R::from(-(sys::FI_ENOSYS as i16))
        }
    )*};
}

define! {
    of1(A)
    of2(A B)
    of3(A B C)
    of4(A B C D)
    of5(A B C D E)
    of6(A B C D E F)
    of7(A B C D E F G)
    of8(A B C D E F G H)
}

/// For an entry that returns text.
pub(super) extern "C" fn text<A, B, C, D>(_: A, _: B, _: C, _: D) -> *const std::ffi::c_char {
    std::ptr::null()
}
