//! From router logits to tiles of tokens that share an expert. A choice is one of a token's experts, and is numbered
//! `token * top_k + rank`.

use cubecl::prelude::*;

use super::common::*;

/// A cube has a token. It finds each expert as the best that comes after the one before. Experts are numbered from
/// `first`, and a choice outside the `held` ones is `held`, with weight 0.
#[cube(launch)]
pub fn route(
    logits: &Rows,
    count: usize,
    top_k: usize,
    first: usize,
    held: usize,
    experts: &mut Array<u32>,
    weights: &mut Array<f32>,
    #[comptime] renormalize: bool,
) {
    let row = CUBE_POS_X as usize;
    let mut last = f32::new(-LOWEST);
    let mut last_expert = 0usize;
    let mut largest = 0.0f32;
    let mut total = 0.0f32;
    for rank in 0..top_k {
        let mut best = f32::new(LOWEST);
        let mut index = 0usize;
        for expert in range_stepped(UNIT_POS as usize, count, CUBE_DIM as usize) {
            let logit = logits.get(row, expert);
            if logit > best && (logit < last || (logit == last && expert > last_expert)) {
                best = logit;
                index = expert;
            }
        }
        last = cube_reduce(best, true);
        last_expert = first_with(best, last, index);
        largest = select(rank == 0, last, largest);
        total += (last - largest).exp();
        if UNIT_POS == 0 {
            let is_held = last_expert >= first && last_expert < first + held;
            experts[row * top_k + rank] = select(is_held, last_expert - first, held) as u32;
            weights[row * top_k + rank] = select(is_held, (last - largest).exp(), 0.0f32);
        }
    }
    if comptime!(!renormalize) {
        let mut own = 0.0f32;
        for expert in range_stepped(UNIT_POS as usize, count, CUBE_DIM as usize) {
            own += (logits.get(row, expert) - largest).exp();
        }
        total = cube_reduce(own, false);
    }
    if UNIT_POS == 0 {
        for choice in row * top_k..(row + 1) * top_k {
            weights[choice] /= total;
        }
    }
}

/// One cube sorts the choices by counting. A tile is three words: its expert, its first place in `order`, its count.
#[cube(launch)]
pub fn group(
    experts: &Array<u32>,
    choices: usize,
    tile_rows: u32,
    order: &mut Array<u32>,
    tiles: &mut Array<u32>,
    most_tiles: usize,
    #[comptime] count: usize,
) {
    let places = SharedMemory::<Atomic<u32>>::new(count);
    for expert in range_stepped(UNIT_POS as usize, count, CUBE_DIM as usize) {
        places[expert].store(0u32);
    }
    sync_cube();
    for choice in range_stepped(UNIT_POS as usize, choices, CUBE_DIM as usize) {
        if (experts[choice] as usize) < count {
            places[experts[choice] as usize].fetch_add(1u32);
        }
    }
    sync_cube();
    if UNIT_POS == 0 {
        let mut place = 0u32;
        let mut tile = 0usize;
        for expert in 0..count {
            let own = places[expert].load();
            for done in range_stepped(0u32, own, tile_rows) {
                tiles[3 * tile] = expert as u32;
                tiles[3 * tile + 1] = place + done;
                tiles[3 * tile + 2] = tile_rows.min(own - done);
                tile += 1;
            }
            places[expert].store(place);
            place += own;
        }
        for unused in tile..most_tiles {
            tiles[3 * unused + 2] = 0u32;
        }
    }
    sync_cube();
    for choice in range_stepped(UNIT_POS as usize, choices, CUBE_DIM as usize) {
        if (experts[choice] as usize) < count {
            let place = places[experts[choice] as usize].fetch_add(1u32);
            order[place as usize] = choice as u32;
        }
    }
}
