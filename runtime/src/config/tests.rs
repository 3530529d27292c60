use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use multirail_fabric::Domain;

use super::*;

fn with(variable: &str, value: impl Into<OsString>) -> Result<Config, BadValue> {
    let value = value.into();
    Config::parse(|name| (name == variable).then(|| value.clone()))
}

#[test]
fn the_defaults_are_those_that_launch_scripts_expect() {
    let expected = Config {
        protocol: None,
        use_low_latency_class: true,
        dmabuf_disabled: false,
        gdr_flush_disabled: false,
        cuda_flush_enabled: false,
        force_num_rails: 0,
        failover: true,
        limit_warnings: true,
        stall_after: Some(Duration::from_secs(60)),
        trace_folder: None,
        nvtx: false,
        interfaces: Vec::new(),
        abort_on_error: false,
        tcp_interface: None,
        excluded_tcp_interfaces: vec!["lo".into(), "docker0".into()],
        use_ipv6_tcp: false,
        mr_cache_disabled: false,
        stripe_bytes_min: 131_072,
        eager_bytes_max: Some(8192),
        queue_depth: Domain::DEFAULT_QUEUE_DEPTH,
        net_latency_us: None,
        tuning_table: None,
        aws_tuner_type: None,
        aws_model_channels: None,
        aws_model_overhead_us: None,
        skip_nics_without_gpu: false,
        duplicate_connections: 0,
        gpudirect_check_disabled: false,
        is_aws: None,
        forced_instance_type: None,
        sysfs: "/sys".into(),
        provider_filter: None,
        provider: None,
        tags_are_ranks: false,
        closes_together: false,
        confirms_sends: true,
        instance_defaults: None,
    };
    assert_eq!(Config::parse(|_| None), Ok(expected));
}

#[test]
fn blank_is_unset_and_every_default_can_be_typed() {
    for setting in SETTINGS {
        for value in ["", " \r", setting.default] {
            assert_eq!(
                with(setting.name, value),
                Ok(Config::default()),
                "{setting:?}"
            );
        }
    }
}

#[test]
fn switches_work_as_people_type_them() {
    for (words, expected) in [
        (["1", "Yes", " ON\r", "TRUE", "-3"], true),
        (["0", "NO", "off ", "False", "00"], false),
    ] {
        for word in words {
            assert_eq!(
                with("OFI_NCCL_USE_IPV6_TCP", word).unwrap().use_ipv6_tcp,
                expected
            );
        }
    }
}

#[test]
fn sizes_work_as_people_type_them() {
    for (text, bytes) in [
        ("4096", 4096),
        ("64k", 65536),
        ("64 KB\r", 65536),
        ("1MiB", 1 << 20),
    ] {
        assert_eq!(
            with("OFI_NCCL_MIN_STRIPE_SIZE", text)
                .unwrap()
                .stripe_bytes_min,
            bytes
        );
    }
    for (text, bytes) in [
        ("-1", None),
        ("Off", None),
        ("0", Some(0)),
        ("4K", Some(4096)),
        ("16384", Some(16384)),
    ] {
        assert_eq!(
            with("OFI_NCCL_EAGER_MAX_SIZE", text)
                .unwrap()
                .eager_bytes_max,
            bytes
        );
    }
}

#[test]
fn the_other_kinds_work_as_people_type_them() {
    let excluded = with("OFI_NCCL_EXCLUDE_TCP_IF", " lo, enP5s0 veth1,\r").unwrap();
    assert_eq!(excluded.excluded_tcp_interfaces, ["lo", "enP5s0", "veth1"]);
    assert_eq!(
        with("FI_TCP_IFACE", "lo").unwrap().tcp_interface.unwrap(),
        "lo"
    );
    assert_eq!(
        with("OFI_NCCL_FORCE_NUM_RAILS", " 4")
            .unwrap()
            .force_num_rails,
        4
    );
    assert_eq!(
        with("OFI_NCCL_NET_LATENCY", "12.5 us")
            .unwrap()
            .net_latency_us,
        Some(12.5)
    );
    assert_eq!(
        with("OFI_NCCL_PROTOCOL", "SendRecv").unwrap().protocol,
        Some(Protocol::SendRecv)
    );
}

#[test]
fn bad_values_are_refused() {
    for (name, values) in [
        ("OFI_NCCL_FORCE_NUM_RAILS", &["5", "-1", "four", "1.5"][..]),
        ("OFI_NCCL_MR_CACHE_DISABLE", &["maybe", "1x"]),
        (
            "OFI_NCCL_MIN_STRIPE_SIZE",
            &["0", "K", "-4K", "4Q", "99999999999999999999999"],
        ),
        ("OFI_NCCL_EAGER_MAX_SIZE", &["2T", "-2"]),
        ("OFI_NCCL_CQ_SIZE", &["0", "15"]),
        ("OFI_NCCL_NIC_DUP_CONNS", &["-1", "33"]),
        ("OFI_NCCL_PLATFORM", &["GCP", "1"]),
        ("MULTIRAIL_SYSFS", &["sys"]),
        ("OFI_NCCL_NET_LATENCY", &["-1", "nan", "inf", "us", "3ms"]),
    ] {
        for value in values {
            assert_eq!(
                with(name, value).map_err(|error| error.name),
                Err(name),
                "{value}"
            );
        }
    }
}

#[test]
fn an_error_names_the_variable_the_value_and_what_is_allowed() {
    assert_eq!(
        with("OFI_NCCL_PROTOCOL", "TCP").unwrap_err().to_string(),
        r#"OFI_NCCL_PROTOCOL="TCP" is not valid: expected RDMA or SENDRECV"#
    );
    let garbled = OsString::from_vec(b"4\n\xff".to_vec());
    assert_eq!(
        with("OFI_NCCL_FORCE_NUM_RAILS", garbled)
            .unwrap_err()
            .to_string(),
        r#"OFI_NCCL_FORCE_NUM_RAILS="4\n\xFF" is not valid: expected a whole number from 0 to 4"#
    );
}

#[test]
fn times_work_as_people_type_them() {
    let stall_after = |text| with("MULTIRAIL_STALL_AFTER", text).map(|config| config.stall_after);
    for (text, millis) in [
        ("90", 90_000),
        ("0.5", 500),
        ("2 MIN\r", 120_000),
        ("1m30s", 90_000),
    ] {
        assert_eq!(stall_after(text), Ok(Some(Duration::from_millis(millis))));
    }
    for text in ["0", "0s", "OFF", "no"] {
        assert_eq!(stall_after(text), Ok(None));
    }
    for text in ["-1", "nan", "inf", "yes", "soon"] {
        assert!(stall_after(text).is_err(), "{text}");
    }
}
