//! The table of functions that a plugin exports for each version.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use crate::properties::{
    MemberDevicesV9, MemberDevicesV12, PropertiesV6, PropertiesV7, PropertiesV8, PropertiesV9,
    PropertiesV10, PropertiesV11, PropertiesV12,
};
use crate::signatures::*;

/// The name in a table, by which `NCCL_NET` selects a plugin.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct PluginName(*const c_char);

impl PluginName {
    /// Wraps `name` for a table in a `static`.
    pub const fn new(name: &'static CStr) -> Self {
        Self(name.as_ptr())
    }

    /// The C string. In a foreign table it may be null, and lasts while its library is loaded.
    pub const fn as_ptr(self) -> *const c_char {
        self.0
    }
}

// SAFETY: the type only hands out its pointer, and never reads or writes through it.
unsafe impl Send for PluginName {}
// SAFETY: as for `Send`.
unsafe impl Sync for PluginName {}

/// Declares a table from the signatures that vary, followed by the functions that v6 lacks.
macro_rules! table {
    (
        $(#[$doc:meta])*
        $table:ident {
            init: $init:ty,
            get_properties: $get_properties:ty,
            listen: $listen:ty,
            connect: $connect:ty,
            accept: $accept:ty,
            reg_mr: $reg_mr:ty,
            isend: $isend:ty,
            irecv: $irecv:ty,
            $($later:ident: $later_type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "each field's type documents it")]
        pub struct $table {
            pub name: PluginName,
            pub init: Option<$init>,
            pub devices: Option<Devices>,
            pub get_properties: Option<$get_properties>,
            pub listen: Option<$listen>,
            pub connect: Option<$connect>,
            pub accept: Option<$accept>,
            pub reg_mr: Option<$reg_mr>,
            pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
            pub dereg_mr: Option<DeregMr>,
            pub isend: Option<$isend>,
            pub irecv: Option<$irecv>,
            pub iflush: Option<Iflush>,
            pub test: Option<Test>,
            pub close_send: Option<Close>,
            pub close_recv: Option<Close>,
            pub close_listen: Option<Close>,
            $(pub $later: Option<$later_type>,)*
        }
    };
}

table! {
    /// `ncclNet_v6_t`.
    NetV6 {
        init: InitV6,
        get_properties: GetProperties<PropertiesV6>,
        listen: ListenV6,
        connect: ConnectV6,
        accept: AcceptV6,
        reg_mr: RegMr<c_int>,
        isend: IsendV6<c_int>,
        irecv: IrecvV6<c_int>,
    }
}

table! {
    /// `ncclNet_v7_t`, which adds device offload.
    NetV7 {
        init: InitV6,
        get_properties: GetProperties<PropertiesV7>,
        listen: ListenV6,
        connect: ConnectV7,
        accept: AcceptV7,
        reg_mr: RegMr<c_int>,
        isend: IsendV6<c_int>,
        irecv: IrecvV6<c_int>,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
    }
}

table! {
    /// `ncclNet_v8_t`, which registers more than 2 GiB.
    NetV8 {
        init: InitV6,
        get_properties: GetProperties<PropertiesV8>,
        listen: ListenV6,
        connect: ConnectV7,
        accept: AcceptV7,
        reg_mr: RegMr<usize>,
        isend: IsendV6<c_int>,
        irecv: IrecvV6<c_int>,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
    }
}

table! {
    /// `ncclNet_v9_t`, which widens message sizes and fuses devices.
    NetV9 {
        init: InitV6,
        get_properties: GetProperties<PropertiesV9>,
        listen: ListenV6,
        connect: ConnectV7,
        accept: AcceptV7,
        reg_mr: RegMr<usize>,
        isend: IsendV6<usize>,
        irecv: IrecvV6<usize>,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_v_device: MakeVDevice<MemberDevicesV9>,
    }
}

table! {
    /// `ncclNet_v10_t`, which adds the profiler and a configuration.
    NetV10 {
        init: InitV10,
        get_properties: GetProperties<PropertiesV10>,
        listen: ListenV6,
        connect: ConnectV10,
        accept: AcceptV7,
        reg_mr: RegMr<usize>,
        isend: IsendV10,
        irecv: IrecvV10,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_v_device: MakeVDevice<MemberDevicesV9>,
    }
}

table! {
    /// `ncclNet_v11_t`, which adds contexts.
    NetV11 {
        init: InitV11,
        get_properties: GetProperties<PropertiesV11>,
        listen: ListenV11,
        connect: ConnectV11,
        accept: AcceptV7,
        reg_mr: RegMr<usize>,
        isend: IsendV10,
        irecv: IrecvV10,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_v_device: MakeVDevice<MemberDevicesV9>,
        finalize: Close,
        set_net_attr: SetNetAttr,
    }
}

table! {
    /// `ncclNet_v12_t`, which fuses up to 8 devices.
    NetV12 {
        init: InitV11,
        get_properties: GetProperties<PropertiesV12>,
        listen: ListenV11,
        connect: ConnectV11,
        accept: AcceptV7,
        reg_mr: RegMr<usize>,
        isend: IsendV10,
        irecv: IrecvV10,
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_v_device: MakeVDevice<MemberDevicesV12>,
        finalize: Close,
        set_net_attr: SetNetAttr,
    }
}
