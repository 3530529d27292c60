//! How variables, the machine and the platform table add up to the settings.

use std::fs;

use multirail::config::{IGNORED, Note, Origin, Protocol, Report, SETTINGS};

const PRODUCT: &str = "devices/virtual/dmi/id/product_name";
const EC2: (&str, &str) = ("devices/virtual/dmi/id/sys_vendor", "Amazon EC2\n");
const ENA: (&str, &str) = ("bus/pci/devices/0000:47:00.0/vendor", "0x1d0f\n");

/// For a machine whose sysfs has just these files.
fn report(files: &[(&str, &str)], variables: &[(&str, &str)]) -> Report {
    let sysfs = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = sysfs.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let root = ("MULTIRAIL_SYSFS", sysfs.path().to_str().unwrap());
    Report::new(variables.iter().copied().chain([root]))
}

fn on(instance_type: &str, variables: &[(&str, &str)]) -> Report {
    report(&[EC2, (PRODUCT, instance_type)], variables)
}

fn from(origin: Origin, report: &Report) -> Vec<String> {
    let ours = (report.variables.iter()).map(|it| (it.setting.name, &it.value, it.origin));
    let nccls = (report.nccl_variables.iter()).map(|it| (it.name, &it.value, it.origin));
    ours.chain(nccls)
        .filter(|&(name, _, from)| from == origin && name != "MULTIRAIL_SYSFS")
        .map(|(name, value, _)| format!("{name}={value}"))
        .collect()
}

#[test]
fn the_platform_fills_in_what_the_user_has_not_set() {
    let report = on(
        "p4d.24xlarge\n",
        &[
            ("OFI_NCCL_NET_LATENCY", " 20\r"),
            ("OFI_NCCL_PROTOCOL", ""),
            ("NCCL_BUFFSIZE", "4194304"),
            ("NCCL_P2P_NET_CHUNKSIZE", " "),
        ],
    );
    assert_eq!(
        from(Origin::User, &report),
        ["OFI_NCCL_NET_LATENCY=20", "NCCL_BUFFSIZE=4194304"]
    );
    assert_eq!(
        from(Origin::Platform, &report),
        [
            "OFI_NCCL_PROTOCOL=SENDRECV",
            "FI_PROVIDER=efa",
            "NCCL_P2P_NET_CHUNKSIZE=524288"
        ]
    );
    assert!(from(Origin::Default, &report).contains(&"OFI_NCCL_MIN_STRIPE_SIZE=128K".into()));
    let config = report.config().unwrap();
    assert_eq!(
        (config.protocol, config.net_latency_us, config.provider),
        (Some(Protocol::SendRecv), Some(20.0), Some("efa".into()))
    );
    assert_eq!(report.instance.unwrap().efa_nics, Some(4));
}

#[test]
fn the_rarer_defaults_apply_and_can_be_overridden() {
    const SKIP: &str = "OFI_NCCL_SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL";
    let config = |instance_type, variables: &[_]| on(instance_type, variables).config().unwrap();
    assert_eq!(config("p3dn.24xlarge", &[]).duplicate_connections, 4);
    let once = [("OFI_NCCL_NIC_DUP_CONNS", "0")];
    assert_eq!(config("p3dn.24xlarge", &once).duplicate_connections, 0);
    assert!(config("p6e-gb200.36xlarge", &[]).skip_nics_without_gpu);
    assert!(!config("p6e-gb200.36xlarge", &[(SKIP, "off")]).skip_nics_without_gpu);
}

#[test]
fn efas_defaults_stay_away_from_another_provider() {
    for (variable, value, protocol) in [
        ("FI_PROVIDER", "tcp", None),
        ("FI_PROVIDER", "EFA ", Some(Protocol::SendRecv)),
        ("MULTIRAIL_INTERFACES", "eth0", Some(Protocol::SendRecv)),
    ] {
        let config = on("p4d.24xlarge", &[(variable, value)]).config().unwrap();
        assert_eq!((config.protocol, config.provider), (protocol, None));
    }
}

#[test]
fn ec2_is_told_by_the_machine_unless_the_user_says_otherwise() {
    let p5 = (PRODUCT, "p5.48xlarge\nmore");
    let forced = ("OFI_NCCL_FORCE_PRODUCT_NAME", "P5EN.48xlarge\r");
    let (aws, off) = (
        ("OFI_NCCL_PLATFORM", "aws"),
        ("OFI_NCCL_PLATFORM", "Default"),
    );
    for (files, variables, expected) in [
        (&[EC2, p5][..], &[][..], Some(Some("p5.48xlarge"))),
        (&[ENA, p5], &[], Some(Some("p5.48xlarge"))),
        (&[ENA], &[], Some(None)),
        (&[EC2, (PRODUCT, "\n")], &[], Some(None)),
        (&[p5, (ENA.0, "0x15b3\n")], &[], None),
        (&[], &[], None),
        (&[], &[aws], Some(None)),
        (&[], &[forced], Some(Some("p5en.48xlarge"))),
        (&[EC2, p5], &[forced], Some(Some("p5en.48xlarge"))),
        (&[EC2, p5], &[forced, off], None),
    ] {
        let report = report(files, variables);
        let found = report.instance.as_ref();
        assert_eq!(found.map(|it| it.instance_type.as_deref()), expected);
        let latency = report.config().unwrap().net_latency_us;
        assert_eq!(latency.is_some(), expected.is_some());
    }
}

#[test]
fn every_bad_value_is_reported_and_none_gives_way_to_the_platforms() {
    let bad = [("OFI_NCCL_PROTOCOL", "UDP"), ("OFI_NCCL_CQ_SIZE", "big")];
    let report = on("p5.48xlarge", &bad);
    let errors = report.variables.iter().filter_map(|it| it.error.as_ref());
    assert!(errors.map(|error| error.name).eq(bad.map(|(name, _)| name)));
    assert_eq!(report.config().unwrap_err().name, "OFI_NCCL_PROTOCOL");
}

#[test]
fn each_variable_of_aws_ofi_nccl_1_21_is_honoured_or_gets_one_note() {
    const NAMES: &str = "ABORT_ON_ERROR CM_NUM_RX_BUFFERS CQ_READ_COUNT CQ_SIZE CUDA_FLUSH_ENABLE \
        DISABLE_CLOSE_MESSAGE DISABLE_DMABUF DISABLE_GDR_REQUIRED_CHECK DISABLE_NATIVE_RDMA_CHECK \
        EAGER_MAX_SIZE EARLY_COMPLETION ENDPOINT_PER_COMM ERRORCHECK_MUTEX EXCLUDE_TCP_IF \
        FORCE_NUM_RAILS FORCE_PRODUCT_NAME GDAKI_EFA_HW_COUNTER GDR_FLUSH_DISABLE \
        GIN_CQ_PROCESS_MAX_ITER MIN_STRIPE_SIZE MR_CACHE_DISABLE MR_KEY_SIZE NET_LATENCY \
        NIC_DUP_CONNS NVTX_TRACE_DIMENSION PLATFORM PROGRESS_MODEL PROTOCOL \
        RDMA_MAX_POSTED_BOUNCE_BUFFERS RDMA_MAX_POSTED_CONTROL_BUFFERS \
        RDMA_MAX_POSTED_EAGER_BUFFERS RDMA_MIN_POSTED_BOUNCE_BUFFERS \
        RDMA_MIN_POSTED_CONTROL_BUFFERS RDMA_MIN_POSTED_EAGER_BUFFERS RR_CTRL_MSG \
        SCHED_MAX_SMALL_RR_SIZE SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL TUNER_NET_COMP_OVERHEAD \
        TUNER_NET_LATENCY TUNER_NUM_CHANNELS TUNER_TYPE USE_IPV6_TCP USE_LOW_LATENCY_TC";
    let names: Vec<_> = (NAMES.split(' ').map(|name| format!("OFI_NCCL_{name}"))).collect();
    let ignored = IGNORED.iter().flat_map(|(names, _)| names.iter().copied());
    let mut known: Vec<_> = SETTINGS.iter().map(|it| it.name).chain(ignored).collect();
    known.retain(|name| name.starts_with("OFI_NCCL_"));
    known.sort_unstable();
    assert_eq!(known, names);

    for name in names {
        let report = report(&[], &[(&name, "1")]);
        let notes: Vec<_> = report.notes.iter().map(Note::to_string).collect();
        if SETTINGS.iter().any(|setting| setting.name == name) {
            assert_eq!(notes, [""; 0]);
        } else {
            let lead = format!("{name} has no effect here: ");
            assert!(matches!(&notes[..], [note] if note.starts_with(&lead)));
            assert!(report.config().is_ok());
        }
    }
}

#[test]
fn a_misspelt_name_gets_a_suggestion() {
    for (name, suggestion) in [
        ("OFI_NCCL_PROTCOL", "OFI_NCCL_PROTOCOL"),
        ("ofi_nccl_protocol", "OFI_NCCL_PROTOCOL"),
        ("OFI_NCLL_PROTOCOL", "OFI_NCCL_PROTOCOL"),
        ("NCCL_OFI_PROTOCOL", "OFI_NCCL_PROTOCOL"),
        ("MULTIRAIL_PROTOCOL", "OFI_NCCL_PROTOCOL"),
        ("OFI_NCCL_FAILOVER", "MULTIRAIL_FAILOVER"),
        ("MULTIRAIL_FAIL_OVER", "MULTIRAIL_FAILOVER"),
        ("MULTI_RAIL_INTERFACE", "MULTIRAIL_INTERFACES"),
        ("OFI_NCCL_DISABLE_MR_CACHE", "OFI_NCCL_MR_CACHE_DISABLE"),
        ("OFI_NCCL_NUM_RAILS", "OFI_NCCL_FORCE_NUM_RAILS"),
        ("OFI_NCCL_TUNER_TPYE", "OFI_NCCL_TUNER_TYPE"),
    ] {
        let notes = report(&[], &[(name, "1")]).notes;
        let name = name.into();
        assert_eq!(notes, [Note::Misspelt { name, suggestion }]);
    }
    assert_eq!(
        report(&[], &[("MULTIRAIL_FAILOVER\n", "0")]).notes[0].to_string(),
        r#""MULTIRAIL_FAILOVER\n" is not a setting, and is ignored: did you mean MULTIRAIL_FAILOVER?"#
    );
}

#[test]
fn other_names_get_no_suggestion() {
    for name in [
        "MULTIRAIL_ALL_FAULTS",
        "MULTIRAIL_ENDURANCE_REPORT",
        "MULTIRAIL_FAULT_REPORT",
        "MULTIRAIL_SEEDS",
        "MULTIRAIL_SETUPS",
        "OFI_NCCL_VERSION",
        "OFI_NCCL_",
    ] {
        let notes = report(&[], &[(name, "1")]).notes;
        assert_eq!(notes, [Note::Unknown { name: name.into() }]);
    }
    let unrelated = [
        ("NCCL_PROTO", "simple"),
        ("NCCL_NET_LATENCY", "1"),
        ("FI_PROVIDER_PATH", "/"),
        ("AWS_OFI_NCCL_VERSION", "1"),
        ("OFI_NCCL_PROTCOL", ""),
        ("OFI_NCCL_TUNER_TYPE", " "),
    ];
    assert_eq!(report(&[], &unrelated).notes, []);
}
