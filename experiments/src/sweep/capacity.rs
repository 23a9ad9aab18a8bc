//! What a search for the most load has found.

/// A load that is kept up within the SLO.
#[derive(Clone, Copy, Debug)]
pub(super) struct Taken {
    /// The runs that showed it were this many times as long as the workload.
    pub(super) lengthened_by: u32,
    pub(super) attainment: f64,
    /// That of the worst seed.
    pub(super) worst_excess: f64,
}

/// A deployment's most load.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    pub(super) rung: i32,
    /// What short runs made of it. The ends of its range are found with such runs, and taken relative to this.
    pub(super) rough_rung: i32,
    pub(super) taken: Taken,
}
