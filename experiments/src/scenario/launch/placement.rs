//! Deals servers out to hosts, and numbers them for their ports.

use std::ops::Range;

use super::server::Server;

/// One process tree that serves on a port, on one host or over several.
pub(super) struct Worker {
    /// Its place among the deployment's servers.
    pub(super) server: usize,
    /// Its place among the workers of that server's role.
    pub(super) replica: u32,
    /// Its place among all workers. `None` if it is the only one.
    pub(super) number: Option<u32>,
    /// Each as a shell spells its address.
    pub(super) hosts: Vec<String>,
    /// The GPUs that it takes of its one host, if others run there too.
    pub(super) devices: Option<Range<u32>>,
    /// Whether the deployment has more than one host.
    pub(super) is_in_cluster: bool,
}

/// Where a worker goes, with hosts by their numbers.
struct Slot {
    server: usize,
    replica: u32,
    hosts: Range<u32>,
    devices: Range<u32>,
}

/// Workers fill a host in turn. One that is larger than a host has as many hosts to itself as split it evenly.
pub(super) fn place(servers: &[Server]) -> Vec<Worker> {
    let slots = slots(servers);
    let is_in_cluster = slots.last().is_some_and(|last| last.hosts.end > 1);
    let address = |host: u32| match is_in_cluster {
        true => format!("$HOST{}", host + 1),
        false => "127.0.0.1".into(),
    };
    let mut workers = Vec::new();
    for (number, slot) in slots.iter().enumerate() {
        let has_next_on_host = slots
            .get(number + 1)
            .is_some_and(|next| next.hosts == slot.hosts);
        let shares_host = slot.devices.start > 0 || has_next_on_host;
        workers.push(Worker {
            server: slot.server,
            replica: slot.replica,
            number: (slots.len() > 1).then_some(number as u32),
            hosts: slot.hosts.clone().map(address).collect(),
            devices: shares_host.then(|| slot.devices.clone()),
            is_in_cluster,
        });
    }
    workers
}

fn slots(servers: &[Server]) -> Vec<Slot> {
    let mut slots: Vec<Slot> = Vec::new();
    for (index, server) in servers.iter().enumerate() {
        let gpus = server.engine.gpus_per_replica();
        let hardware = &server.group.settings.hardware;
        for replica in 0..server.engine.replicas {
            let has_room = |last: &&Slot| {
                let is_alike = servers[last.server]
                    .group
                    .settings
                    .hardware
                    .is_like(hardware);
                is_alike && last.devices.end + gpus <= hardware.gpus_per_node()
            };
            let (hosts, first_device) = match slots.last().filter(has_room) {
                Some(last) => (last.hosts.clone(), last.devices.end),
                None => {
                    let first_host = slots.last().map_or(0, |last| last.hosts.end);
                    (first_host..first_host + server.nodes(), 0)
                }
            };
            slots.push(Slot {
                server: index,
                replica,
                hosts,
                devices: first_device..first_device + gpus,
            });
        }
    }
    slots
}
