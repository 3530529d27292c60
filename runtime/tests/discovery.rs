//! Discovery over the real libfabric.

use multirail::config::Config;
use multirail::discovery::{DiscoveryError, discover};
use multirail_core::rail::{Domain as _, MAX_RAILS, Rail as _};
use multirail_fabric::Domain;

fn asking(provider: &str, interface: &str) -> Config {
    let mut config = Config::default();
    config.provider = Some(provider.into());
    config.tcp_interface = Some(interface.into());
    config
}

#[test]
fn loopback_is_one_device_of_one_rail() {
    let [device] = &discover(&asking("tcp", "lo")).unwrap()[..] else {
        panic!("expected one device");
    };
    assert_eq!(
        (&*device.name, device.rails.len(), &device.pci_path),
        ("lo", 1, &None)
    );
    assert_eq!(device.rails[0].description().provider, "tcp");
    assert!(device.speed_mbps > 0);
}

#[test]
fn forced_rails_repeat_the_nic_but_not_its_speed() {
    let mut config = asking("tcp", "lo");
    let plain = discover(&config).unwrap().remove(0);
    config.force_num_rails = MAX_RAILS;
    let forced = discover(&config).unwrap().remove(0);
    assert_eq!(
        (forced.speed_mbps, forced.guid),
        (plain.speed_mbps, plain.guid)
    );

    let open = |nic| {
        Domain::open(nic, config.queue_depth)
            .unwrap()
            .open_rail()
            .unwrap()
    };
    let rails: Vec<_> = forced.rails.iter().map(open).collect();
    let names: std::collections::HashSet<_> = rails.iter().map(|rail| rail.address()).collect();
    assert_eq!(names.len(), MAX_RAILS);

    config.force_num_rails += 1;
    assert_eq!(
        discover(&config).unwrap_err(),
        DiscoveryError::TooManyRails(MAX_RAILS + 1)
    );
}

#[test]
fn finding_nothing_says_what_was_tried_and_why_it_was_refused() {
    for (provider, why) in [
        (
            "tcp",
            "tcp on lo is not the interface that FI_TCP_IFACE names",
        ),
        ("no-such-provider", "no NIC was offered"),
    ] {
        let error = discover(&asking(provider, "no-such-interface"))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&format!("asked {provider:?}")) && error.contains(why),
            "{error}"
        );
    }
}
