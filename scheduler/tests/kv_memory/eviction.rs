use std::sync::mpsc::{Sender, channel};

use twinfer_scheduler::eviction::{Lfu, Lru, Marconi, PinConversations};
use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::*;

use crate::driver::{BLOCK, Driver, config};

fn with(config: Config, eviction: impl Eviction) -> Driver {
    Driver::with(config, Fcfs::default(), eviction)
}

/// Has every default, and is not [`Lru`].
struct Defaults;

impl Eviction for Defaults {}

#[test]
fn the_traits_defaults_evict_as_lru_does() {
    let mut config = config(24, 40);
    config.state = StateLayout::Shared { groups: 2 };
    let hits = |mut driver: Driver| -> Vec<[u32; 2]> {
        let requests = (0..200_u64).map(|nth| BlockHash(nth).then(0).0);
        requests
            .map(|random| driver.serve(random % 7, 1 + (random >> 8) as u32 % 9))
            .collect()
    };
    let expected = hits(with(config.clone(), Lru::default()));
    assert!(expected.iter().any(|hit| hit[0] > 0) && expected.iter().any(|hit| hit[1] > 0));
    assert_eq!(hits(with(config, Defaults)), expected);
}

#[test]
fn lfu_keeps_a_popular_prefix_through_a_scan_in_either_tier() {
    fn after_a_scan(config: Config, eviction: impl Eviction) -> [u32; 2] {
        let mut driver = with(config, eviction);
        for text in [1, 1, 1, 2, 3, 4, 5] {
            driver.serve(text, 4);
        }
        driver.serve(1, 4)
    }
    assert_eq!(after_a_scan(config(10, 0), Lru::default()), [0, 0]);
    assert_eq!(after_a_scan(config(10, 0), Lfu::default()), [4, 0]);
    assert_eq!(after_a_scan(config(5, 10), Lru::default()), [0, 0]);
    assert_eq!(after_a_scan(config(5, 10), Lfu::default()), [0, 4]);
}

#[test]
fn with_aging_lfu_lets_go_of_a_prefix_that_was_popular_once() {
    let after_a_long_scan = |options| {
        let mut driver = with(config(10, 0), toml::from_str::<Lfu>(options).unwrap());
        for text in [1, 1, 1].into_iter().chain(2..20) {
            driver.serve(text, 4);
        }
        driver.serve(1, 4)
    };
    assert_eq!(after_a_long_scan(""), [4, 0]);
    assert_eq!(after_a_long_scan("aging = true"), [0, 0]);
}

#[test]
fn marconi_keeps_a_long_prefix_through_many_short_ones() {
    fn long_hit(eviction: impl Eviction) -> u32 {
        let mut config = config(50, 0);
        config.state = StateLayout::Shared { groups: 3 };
        let mut driver = with(config, eviction);
        driver.serve(1, 30);
        for text in 2..12 {
            driver.serve(text, 1);
        }
        driver.serve(1, 30)[0]
    }
    assert_eq!(long_hit(Lru::default()), 0);
    assert_eq!(long_hit(toml::from_str::<Marconi>("alpha = 0").unwrap()), 0);
    assert_eq!(long_hit(Marconi::default()), 30);
}

#[test]
fn when_conversations_overflow_a_tier_the_pinned_ones_go_on_hitting() {
    fn second_turns(config: Config, eviction: impl Eviction) -> Vec<[u32; 2]> {
        let mut driver = with(config, eviction);
        let turns = (0..2).flat_map(|number| (0..4).map(move |text| Turn::new(text, number)));
        let hits = turns.map(|turn| driver.serve_as(turn.conversation, 4, Some(turn)));
        hits.collect::<Vec<_>>().split_off(4)
    }
    let pin = PinConversations::default;
    let miss = [0, 0];
    assert_eq!(second_turns(config(13, 0), Lru::default()), [miss; 4]);
    assert_eq!(second_turns(config(13, 0), pin())[..2], [[4, 0]; 2]);
    assert_eq!(second_turns(config(5, 8), Lru::default()), [miss; 4]);
    assert_eq!(
        second_turns(config(5, 8), pin()),
        [[0, 4], [0, 4], miss, miss]
    );
}

#[test]
fn a_pin_protects_a_conversation_only_until_it_expires() {
    let hit_after = |pause_s| {
        let mut driver = with(config(9, 0), PinConversations::default());
        driver.serve_as(1, 4, Some(Turn::new(1, 0)));
        driver.now += Nanos::from_secs(pause_s);
        driver.serve(2, 4);
        driver.serve(3, 4);
        driver.serve(1, 4)[0]
    };
    assert_eq!([hit_after(59.0), hit_after(61.0)], [4, 0]);
}

pub(crate) struct KeepsStates(pub(crate) bool);

impl Eviction for KeepsStates {
    fn keeps_state(&mut self, _: &StateCandidate) -> bool {
        self.0
    }
}

#[test]
fn a_policy_chooses_which_states_are_kept() {
    fn hits(eviction: impl Eviction) -> [u32; 2] {
        let mut config = config(99, 0);
        config.state = StateLayout::Shared { groups: 1 };
        config.max_num_batched_tokens = 2 * BLOCK;
        let mut driver = with(config, eviction);
        driver.serve(1, 8);
        [driver.serve(1, 4)[0], driver.serve(1, 8)[0]]
    }
    assert_eq!(hits(Lru::default()), [0, 8]);
    assert_eq!(hits(KeepsStates(true)), [4, 8]);
    assert_eq!(hits(KeepsStates(false)), [0, 0]);
}

struct Witness {
    scored: Sender<(Tier, BlockHash, u32)>,
    evicted: Sender<(Tier, BlockHash)>,
}

impl Eviction for Witness {
    fn score(&mut self, block: &CachedBlock) -> f64 {
        let _ = self.scored.send((block.tier, block.hash, block.end));
        0.0
    }

    fn on_evict(&mut self, tier: Tier, hash: BlockHash) {
        let _ = self.evicted.send((tier, hash));
    }
}

#[test]
fn a_policy_hears_of_each_eviction_and_tails_go_first() {
    let (scored, scores) = channel();
    let (evicted, evictions) = channel();
    let mut driver = with(config(6, 6), Witness { scored, evicted });
    driver.serve(1, 4);
    driver.serve(2, 4);
    let scores: Vec<_> = scores.try_iter().collect();
    let end_of = |(tier, hash)| {
        let score = scores
            .iter()
            .find(|score| (score.0, score.1) == (tier, hash));
        (tier, score.unwrap().2 / BLOCK)
    };
    let mut evictions: Vec<_> = evictions.try_iter().map(end_of).collect();
    evictions.sort_by_key(|&(tier, _)| tier);
    let (gpu, host) = (Tier::Gpu, Tier::Host);
    assert_eq!(
        evictions,
        [(gpu, 4), (gpu, 3), (gpu, 2), (host, 4), (host, 3)]
    );
}
