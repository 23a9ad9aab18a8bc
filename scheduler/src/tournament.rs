//! The least of many keys that keep changing, such as the loads of a fleet's workers or their next events.

/// The bits of a node that hold the player's number. The key is above them.
const PLAYER_BITS: u32 = 32;
const NO_KEY: u128 = u128::MAX;

/// A tournament tree. Unlike a heap's, its updates have no branch that depends on the keys, so a large one
/// takes hardly longer than a small one.
pub struct Tournament {
    /// Node 1 is the root, and the children of node `n` are `2n` and `2n + 1`. The second half are the players.
    nodes: Vec<u128>,
}

impl Tournament {
    /// So many players, numbered from 0, none of whom has a key.
    pub fn new(players: usize) -> Self {
        Self {
            nodes: vec![NO_KEY; 2 * players.max(1)],
        }
    }

    /// Replaces a player's key, of which 96 bits count.
    #[inline]
    pub fn set(&mut self, player: usize, key: Option<u128>) {
        let mut least = key.map_or(NO_KEY, |key| key << PLAYER_BITS | player as u128);
        let mut node = self.nodes.len() / 2 + player;
        if self.nodes[node] == least {
            return;
        }
        self.nodes[node] = least;
        while node > 1 {
            least = least.min(self.nodes[node ^ 1]);
            node /= 2;
            self.nodes[node] = least;
        }
    }

    /// The player with the least key, the lowest number among equals, and that key.
    #[inline]
    pub fn first(&self) -> Option<(usize, u128)> {
        let root = self.nodes[1];
        // Comparing the whole node would load it as one vector, and stall on the two stores that wrote it.
        let player = root as u32;
        (player != NO_KEY as u32).then_some((player as usize, root >> PLAYER_BITS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::BlockHash;

    #[test]
    fn the_first_is_always_the_least() {
        for players in [1, 2, 3, 7, 8, 13] {
            let mut tournament = Tournament::new(players);
            let mut keys = vec![None; players];
            for round in 0..500 {
                let BlockHash(random) = BlockHash(players as u64).then(round);
                let player = (random >> 8) as usize % players;
                keys[player] = u128::from(random % 6).checked_sub(1);
                tournament.set(player, keys[player]);
                let with_key = (0..players).filter_map(|player| Some((player, keys[player]?)));
                assert_eq!(tournament.first(), with_key.min_by_key(|&(_, key)| key));
            }
        }
    }
}
