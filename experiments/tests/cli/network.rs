//! Several hosts on one machine: network namespaces on a bridge, or loopback where those are not allowed.

use std::sync::atomic::{AtomicU32, Ordering};

use super::*;

static NUM_NETWORKS: AtomicU32 = AtomicU32::new(0);

pub(super) struct Network {
    /// Begins the names of its bridge and its namespaces. `None` on loopback.
    name: Option<String>,
    /// Within 198.18.0.0/15, which RFC 2544 keeps for tests.
    subnet: String,
    num_hosts: usize,
}

fn succeeds(line: &str) -> bool {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output();
    output.is_ok_and(|output| output.status.success())
}

#[track_caller]
fn must(line: &str) {
    assert!(succeeds(line), "{line}");
}

impl Network {
    pub(super) fn new(num_hosts: usize) -> Self {
        let number = NUM_NETWORKS.fetch_add(1, Ordering::Relaxed);
        let process = std::process::id();
        let name = format!("tw{process:x}n{number}");
        let subnet = format!("198.18.{}", (32 * process + number) % 256);
        let has_namespaces = succeeds(&format!("ip netns add {name}h0"));
        let network = Self {
            name: has_namespaces.then(|| name.clone()),
            subnet: subnet.clone(),
            num_hosts,
        };
        if !has_namespaces {
            eprintln!("network namespaces are not allowed here, so all hosts are on loopback");
            return network;
        }
        must(&format!("ip link add {name} type bridge"));
        must(&format!("ip address add {subnet}.254/24 dev {name}"));
        must(&format!("ip link set {name} up"));
        for host in 0..num_hosts {
            let space = format!("{name}h{host}");
            if host > 0 {
                must(&format!("ip netns add {space}"));
            }
            must(&format!(
                "ip link add {space} type veth peer name eth0 netns {space}"
            ));
            must(&format!("ip link set {space} master {name} up"));
            must(&format!(
                "ip -n {space} address add {}/24 dev eth0",
                network.address(host)
            ));
            must(&format!("ip -n {space} link set eth0 up"));
            must(&format!("ip -n {space} link set lo up"));
            // UCX passes over a link that is not running yet.
            wait_until(|| {
                succeeds(&format!(
                    "ip netns exec {space} grep -q up /sys/class/net/eth0/operstate"
                ))
            });
        }
        network
    }

    pub(super) fn has_namespaces(&self) -> bool {
        self.name.is_some()
    }

    pub(super) fn address(&self, host: usize) -> String {
        match self.name {
            Some(_) => format!("{}.{}", self.subnet, host + 1),
            None => "127.0.0.1".into(),
        }
    }

    /// What runs a program on a host. Shared memory would go round the network.
    pub(super) fn launcher(&self, host: usize) -> String {
        let address = self.address(host);
        format!(
            "{}env UCX_TLS=tcp,self TWINFER_TRANSFER_HOST={address}",
            self.on(host)
        )
    }

    pub(super) fn twinfer_on(&self, host: usize) -> Command {
        let launcher = self.launcher(host);
        let mut words = launcher.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(env!("CARGO_BIN_EXE_twinfer"));
        command
    }

    /// Limits what a host sends.
    pub(super) fn slow_down(&self, host: usize, rate: &str) {
        must(&format!(
            "{}tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency 20ms",
            self.on_own(host)
        ));
    }

    /// While it is cut, all that `from` sends to `to` is lost without a word.
    pub(super) fn set_cut(&self, from: usize, to: usize, is_cut: bool) {
        let neighbour = format!("{} dev eth0", self.address(to));
        let change = match is_cut {
            true => format!("replace {neighbour} lladdr 02:00:00:00:00:01 nud permanent"),
            false => format!("delete {neighbour}"),
        };
        must(&format!("{}ip neighbour {change}", self.on_own(from)));
    }

    fn on(&self, host: usize) -> String {
        let prefix = self
            .name
            .as_ref()
            .map(|name| format!("ip netns exec {name}h{host} "));
        prefix.unwrap_or_default()
    }

    /// For a command that must never reach the machine's own network.
    fn on_own(&self, host: usize) -> String {
        assert!(self.has_namespaces());
        self.on(host)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            for host in 0..self.num_hosts {
                succeeds(&format!("ip link delete {name}h{host}"));
                succeeds(&format!("ip netns delete {name}h{host}"));
            }
            succeeds(&format!("ip link delete {name}"));
        }
    }
}
