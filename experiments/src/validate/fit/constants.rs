//! The constants of a [`Host`] as a list of numbers.

use twinfer_sim::Host;

use crate::input::field_names;

/// In the order of [`names`].
pub(super) type Constants = Vec<f64>;

pub(super) fn names() -> &'static [&'static str] {
    field_names::<Host>()
}

pub(super) fn index_of(name: &str) -> usize {
    let index = names().iter().position(|&known| known == name);
    index.expect("it is a field of Host")
}

pub(super) fn constants_of(host: &Host) -> Constants {
    let table = toml::Table::try_from(host).expect("the constants are numbers");
    let value = |name: &&str| table[*name].as_float().unwrap_or_default();
    names().iter().map(value).collect()
}

pub(super) fn host_with(constants: &[f64]) -> Host {
    let entry = |(&name, &value): (&&str, &f64)| (name.to_owned(), value.into());
    let table: toml::Table = names().iter().zip(constants).map(entry).collect();
    table.try_into().expect("the keys are those of Host")
}

/// The same as a profile stores it.
pub(super) fn rounded_host(constants: &[f64]) -> Host {
    let rounded: Constants = constants.iter().copied().map(to_three_digits).collect();
    host_with(&rounded)
}

/// Keeps the profiles short, and the same on every machine.
pub(in crate::validate) fn to_three_digits(exact: f64) -> f64 {
    format!("{exact:.2e}").parse().unwrap_or(exact)
}

/// Adds `factor` times each of `terms` to its sum.
pub(super) fn add_multiple(sums: &mut [f64], terms: &[f64], factor: f64) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
