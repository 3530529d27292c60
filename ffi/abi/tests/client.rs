//! The client against the mock plugin.

#![allow(unsafe_code)]

use std::time::Duration;

use multirail_mock_plugin::{Fault, library_path};
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Error, Plugin, RecvComm, Result, SendComm};
use multirail_nccl_abi::{ResultCode, Version};

fn load(version: Option<Version>) -> Result<Plugin> {
    // SAFETY: the mock is sound on its device without a fault, the only one that gets traffic here.
    unsafe { Plugin::load(library_path(), version) }
}

fn connect(version: Version) -> Result<(SendComm, RecvComm)> {
    let context = load(Some(version))?.init(1)?;
    context.connect_to(&context, Fault::None.device(), Duration::MAX)
}

#[test]
fn the_newest_table_is_the_default() -> Result<()> {
    let plugin = load(None)?;
    assert_eq!((plugin.name(), plugin.version()), (c"Mock", Version::V11));
    assert!(matches!(
        load(Some(Version::V12)),
        Err(Error::VersionNotExported { .. })
    ));
    Ok(())
}

#[test]
fn properties_are_read_in_the_layout_of_the_version() -> Result<()> {
    for (version, has_field) in [(Version::V6, false), (Version::V11, true)] {
        let context = load(Some(version))?.init(1)?;
        let properties = context.properties(3)?;
        assert_eq!((properties.name, properties.guid), (c"unix", 3));
        assert_eq!(properties.reg_is_global, has_field);
    }
    Ok(())
}

#[test]
fn a_message_moves_from_one_range_to_another() -> Result<()> {
    for version in [Version::V6, Version::V11] {
        let (sender, receiver) = connect(version)?;
        let (mut from, mut into) = (sender.register(6)?, receiver.register(8)?);
        from.bytes_mut().copy_from_slice(b"abcdef");

        let mut send = sender.isend(&from, 1..=3, 0)?.unwrap();
        let mut recv = receiver.irecv(&mut [into.slot(2.., 0)])?.unwrap();
        while !(send.test()? & recv.test()?) {}

        assert_eq!((send.sizes(), recv.sizes()), (&[3][..], &[3][..]));
        assert_eq!(into.bytes(), b"\0\0bcd\0\0\0");
        from.deregister()?;
        sender.close()?;
    }
    Ok(())
}

#[test]
fn an_error_has_the_call_the_code_and_the_warning() -> Result<()> {
    let log = Capture::this_thread();
    let error = load(None)?.init(1)?.listen(99).unwrap_err();
    assert_eq!(
        error.to_string(),
        "listen returned ncclSystemError: no device 99"
    );
    assert_eq!(error.code(), Some(ResultCode::SYSTEM_ERROR));
    assert_eq!(log.warnings(), ["no device 99"]);
    Ok(())
}

#[test]
fn a_null_function_is_an_error() -> Result<()> {
    let (_sender, receiver) = connect(Version::V11)?;
    let flush = receiver.iflush(&mut [receiver.register(1)?.slot(.., 0)]);
    assert!(matches!(flush, Err(Error::Missing { call: "iflush" })));
    Ok(())
}

#[test]
fn a_size_is_never_truncated_for_an_old_version() -> Result<()> {
    let (sender, _receiver) = connect(Version::V6)?;
    assert!(matches!(
        sender.register(1 << 31),
        Err(Error::TooLarge { call: "regMr", .. })
    ));
    Ok(())
}

#[test]
fn a_context_is_finalized_once_after_all_that_was_made_from_it() -> Result<()> {
    let log = Capture::this_thread();
    let stops = || {
        log.lines()
            .iter()
            .filter(|line| line.text.contains("stopped"))
            .count()
    };
    let buffer = connect(Version::V11)?.0.register(1)?;
    assert_eq!(stops(), 0);
    drop(buffer);
    assert_eq!(stops(), 1);
    load(None)?.init(2)?.finalize()?;
    assert_eq!(stops(), 2);
    Ok(())
}

#[test]
#[should_panic = "a request is using the buffer"]
fn a_buffer_cannot_be_read_during_a_receive() {
    let (_sender, receiver) = connect(Version::V11).unwrap();
    let mut into = receiver.register(1).unwrap();
    let _recv = receiver.irecv(&mut [into.slot(.., 0)]).unwrap();
    into.bytes();
}

#[test]
#[should_panic = "never finished"]
fn dropping_a_request_does_not_free_its_buffer() {
    let (sender, _receiver) = connect(Version::V11).unwrap();
    let mut from = sender.register(1).unwrap();
    drop(sender.isend(&from, .., 0).unwrap());
    from.bytes_mut();
}
