//! The ways in which a quantisation scheme names modules.

use std::collections::HashSet;

use fancy_regex::Regex;

use crate::ModelError;

/// What marks a name as a regular expression.
const REGEX_PREFIX: &str = "re:";

/// The names of one projection, in each spelling that checkpoints use, the likeliest first.
pub(super) struct ModuleNames {
    /// Those of the checkpoint's own module, such as `q_proj`. Expert 0 stands for all experts.
    pub(super) own: Vec<String>,
    /// Those of the layer that engines run it in, such as `qkv_proj` or `experts`.
    pub(super) fused: Vec<String>,
    pub(super) is_expert: bool,
    /// Whether it is the embedding or the head, which no scheme takes for a linear layer.
    pub(super) is_vocabulary_table: bool,
}

impl ModuleNames {
    pub(super) fn all(&self) -> impl Iterator<Item = &str> {
        self.own.iter().chain(&self.fused).map(String::as_str)
    }

    /// The names that vLLM tries loose patterns on. Experts have only one, so that a pattern for the router, `gate`,
    /// does not find each expert's `gate_proj`.
    fn of_layers(&self) -> impl Iterator<Item = &str> {
        let own = if self.is_expert { &[] } else { &self.own[..] };
        own.iter().chain(&self.fused).map(String::as_str)
    }
}

/// A set of modules.
pub(super) enum Modules {
    /// Every projection of the layers.
    Linear,
    /// Those of them that are in another set.
    LinearAmong(Box<Self>),
    /// The routed experts.
    Experts,
    /// Those with one of these names, or whose name begins as one of these expressions says.
    Named(HashSet<String>, Vec<Expression>),
    /// Those that have one of these as a run of their name's dotted parts, or in whose name one of these expressions
    /// is found. A module thus stands for all that it contains.
    Within(HashSet<String>, Vec<Expression>),
    /// Those whose layer's name has one of these in it.
    Containing(Vec<String>),
    /// Those whose layer's name begins as the expression says.
    Matching(Expression),
}

impl Modules {
    /// Whole names, and expressions after `re:`, as compressed-tensors has them.
    pub(super) fn named(entries: impl IntoIterator<Item = String>) -> Result<Self, ModelError> {
        let mut names = HashSet::new();
        let mut expressions = Vec::new();
        for entry in entries {
            if let Some(expression) = entry.strip_prefix(REGEX_PREFIX) {
                expressions.push(from_start(expression)?);
            } else {
                names.insert(entry);
            }
        }
        Ok(Self::Named(names, expressions))
    }

    /// Names of modules or of their parents, perhaps without the root and with the shell's wildcards, as transformers
    /// and ModelOpt have them.
    pub(super) fn within(entries: Vec<String>) -> Result<Self, ModelError> {
        let mut names = HashSet::new();
        let mut expressions = Vec::new();
        let mut globs = Vec::new();
        for entry in entries {
            if let Some(expression) = entry.strip_prefix(REGEX_PREFIX) {
                expressions.push(from_start(expression)?);
            } else if entry.contains(['*', '?', '[']) {
                globs.push(glob_as_regex(&entry));
            } else {
                names.insert(entry.trim_end_matches('.').into());
            }
        }
        if !globs.is_empty() {
            let any_glob = globs.join("|");
            expressions.push(compiled(
                &format!(r"(?:^|\.)(?:{any_glob})(?:\.|$)"),
                "a name with wildcards",
            )?);
        }
        Ok(Self::Within(names, expressions))
    }

    pub(super) fn matching(expression: &str) -> Result<Self, ModelError> {
        from_start(expression).map(Self::Matching)
    }

    pub(super) fn contains(&self, module: &ModuleNames) -> bool {
        match self {
            Self::Linear => !module.is_vocabulary_table,
            Self::LinearAmong(others) => Self::Linear.contains(module) && others.contains(module),
            Self::Experts => module.is_expert,
            Self::Named(names, expressions) => {
                module.all().any(|name| names.contains(name)) || any_matches(expressions, module)
            }
            Self::Within(names, expressions) => {
                let mut runs = module.all().flat_map(runs_of_parts);
                runs.any(|run| names.contains(run)) || any_matches(expressions, module)
            }
            Self::Containing(parts) => module
                .of_layers()
                .any(|name| parts.iter().any(|part| name.contains(part))),
            Self::Matching(expression) => expression.matches(module, module.of_layers()),
        }
    }
}

/// A regular expression over the names of modules.
pub(super) struct Expression {
    regex: Regex,
    /// Whether it says what a name must not have, and so would fit a spelling that its author did not mean.
    has_negation: bool,
}

impl Expression {
    fn matches<'a>(
        &self,
        module: &ModuleNames,
        mut spellings: impl Iterator<Item = &'a str>,
    ) -> bool {
        // Matching fails only by backtracking without end, and has then found nothing.
        let is_match = |name: &str| self.regex.is_match(name).unwrap_or(false);
        if self.has_negation {
            is_match(&module.own[0])
        } else {
            spellings.any(is_match)
        }
    }
}

fn any_matches(expressions: &[Expression], module: &ModuleNames) -> bool {
    expressions
        .iter()
        .any(|expression| expression.matches(module, module.all()))
}

/// As Python's `re.match` applies it.
fn from_start(expression: &str) -> Result<Expression, ModelError> {
    compiled(&format!("^(?:{expression})"), &format!("`{expression}`"))
}

fn compiled(expression: &str, what: &str) -> Result<Expression, ModelError> {
    let regex = Regex::new(expression)
        .map_err(|error| ModelError::Config(format!("{what} is not a valid pattern ({error})")))?;
    Ok(Expression {
        regex,
        has_negation: expression.contains("(?!") || expression.contains("(?<!"),
    })
}

fn glob_as_regex(glob: &str) -> String {
    fancy_regex::escape(glob)
        .replace(r"\*", ".*")
        .replace(r"\?", ".")
        .replace(r"\[!", "[^")
        .replace(r"\[", "[")
        .replace(r"\]", "]")
}

/// For `a.b.c`: `a`, `a.b`, `a.b.c`, `b`, `b.c` and `c`.
fn runs_of_parts(name: &str) -> impl Iterator<Item = &str> {
    let after_dots = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    [name].into_iter().chain(after_dots).flat_map(|tail| {
        let before_dots = tail.match_indices('.').map(|(dot, _)| &tail[..dot]);
        before_dots.chain([tail])
    })
}
