//! The commands that a shell script would run if it were given no arguments and no environment. Nothing is run.
//!
//! What cannot be known, such as a program's output, stays in a word with its `$`. That is why this is no shell's own
//! parser, and it must also take what people paste: a prompt, or a `<placeholder>`.

mod arithmetic;
mod condition;
mod expansion;
mod lexer;
mod loops;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use self::expansion::{Unset, Variables, is_in_name};
use self::lexer::{Connector, MAX_NESTING, Statement};
use super::significance::changes_speed;
use crate::error::{Error, Result};

/// Loops and functions may run so many statements and handle so many bytes, in all.
const MAX_STATEMENTS: usize = 1_000_000;
const MAX_BYTES: usize = 1 << 26;
const OPENERS: [&str; 6] = ["if", "while", "until", "for", "case", "{"];
const CLOSERS: [&str; 4] = ["fi", "done", "esac", "}"];
const DECLARATIONS: [&str; 5] = ["export", "local", "readonly", "declare", "typeset"];
/// A prompt, and the key of a systemd unit.
const LINE_PREFIXES: [&str; 2] = ["$ ", "ExecStart="];
/// They only mention the commands in their arguments.
const MENTIONERS: [&str; 6] = ["echo", "printf", "pkill", "pgrep", "grep", "which"];

pub(super) struct Command {
    pub(super) words: Vec<String>,
    /// The words of the commands that were given it as a script, such as `ssh` or `bash -c`.
    pub(super) wrappers: Vec<String>,
    pub(super) reach: Reach,
    /// The variables that are set for it, and those that are exported and change an engine's speed.
    pub(super) environment: Vec<String>,
    pub(super) line: usize,
    pub(super) comment: String,
}

/// What is known of how often a statement runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    Certain,
    /// It depends on a condition that cannot be known.
    Perhaps,
    /// It is in a loop whose length cannot be known, and is followed once.
    UnknownTimes,
}

/// A word that `is_script` is read as one too, as `bash -c` or `ssh` would.
pub(super) fn commands(script: &str, is_script: fn(&str) -> bool) -> Result<Vec<Command>> {
    // A space after a line's backslash is never meant.
    let lines = script.split('\n').map(str::trim_end);
    let lines = lines.map(|line| {
        let command = LINE_PREFIXES
            .iter()
            .find_map(|prefix| line.strip_prefix(prefix));
        command.unwrap_or(line)
    });
    let mut shell = Shell {
        is_script,
        variables: Variables::default(),
        exported: BTreeSet::new(),
        functions: HashMap::new(),
        commands: Vec::new(),
        wrappers: Vec::new(),
        status: None,
        has_met_break: false,
        follows_a_test: false,
        statements_left: MAX_STATEMENTS,
        bytes_left: MAX_BYTES,
    };
    shell.variables.set_arguments(&[]);
    let outermost = Context {
        reach: Reach::Certain,
        depth: 0,
    };
    shell.run(
        &lexer::statements(&Vec::from_iter(lines).join("\n"))?,
        outermost,
    )?;
    Ok(shell.commands)
}

#[derive(Clone, Copy)]
struct Context {
    reach: Reach,
    depth: usize,
}

impl Context {
    /// That of statements which are reached if `is_reached`. `None` if they are known not to be.
    fn when(self, is_reached: Option<bool>) -> Option<Self> {
        match is_reached {
            Some(true) => Some(self),
            Some(false) => None,
            None => Some(self.at_best(Reach::Perhaps)),
        }
    }

    fn at_best(self, reach: Reach) -> Self {
        Self {
            reach: self.reach.max(reach),
            ..self
        }
    }
}

struct Shell {
    is_script: fn(&str) -> bool,
    variables: Variables,
    exported: BTreeSet<String>,
    functions: HashMap<String, Rc<[Statement]>>,
    commands: Vec<Command>,
    wrappers: Vec<String>,
    /// Whether the loop that is running may have been left.
    has_met_break: bool,
    /// Whether the last command succeeded, if that is known.
    status: Option<bool>,
    follows_a_test: bool,
    statements_left: usize,
    bytes_left: usize,
}

impl Shell {
    fn run(&mut self, mut statements: &[Statement], mut context: Context) -> Result<()> {
        context.depth += 1;
        while let Some(first) = statements.first() {
            let (block, rest) = statements.split_at(block_length(statements));
            statements = rest;
            self.statements_left = self.statements_left.saturating_sub(block.len());
            if context.depth > MAX_NESTING || self.statements_left == 0 || self.bytes_left == 0 {
                let problem = "the script is too long or too deeply nested to follow; import the server's command alone";
                return Err(Error::malformed(problem).at(format_args!("line {}", first.line)));
            }
            // Any other `exit` is a check, such as that of the arguments which the script is read without.
            if keyword(first) == "exit"
                && context.depth == 1
                && first.connector == Connector::Always
            {
                break;
            }
            let reached = match first.connector {
                Connector::Always => Some(context),
                // A command such as `cd` is taken to succeed.
                Connector::IfItSucceeded if !self.follows_a_test => Some(context),
                Connector::IfItSucceeded => context.when(self.status),
                Connector::IfItFailed => context.when(self.status.map(|status| !status)),
            };
            if let Some(context) = reached {
                self.run_block(block, context)?;
            }
        }
        Ok(())
    }

    fn run_block(&mut self, block: &[Statement], context: Context) -> Result<()> {
        let (first, body) = (&block[0], &block[1..]);
        match (keyword(first), &first.words[1..]) {
            ("if" | "elif", _) => self.run_conditional(body, context),
            ("while" | "until" | "for", _) => {
                let outer = std::mem::take(&mut self.has_met_break);
                self.run_loop(first, body, context)?;
                self.has_met_break = outer;
                Ok(())
            }
            ("break", _) => {
                self.has_met_break = true;
                Ok(())
            }
            ("case", _) => self.run(body, context.at_best(Reach::Perhaps)),
            ("{", _) => self.run(body, context),
            ("function", [name]) => {
                self.functions.insert(name.clone(), body.into());
                Ok(())
            }
            ("do" | "then", _) => Ok(()),
            (word, _) if CLOSERS.contains(&word) => Ok(()),
            _ => self.run_simple(first, context),
        }
    }

    fn run_loop(&mut self, header: &Statement, body: &[Statement], context: Context) -> Result<()> {
        let of_unknown_length = context.at_best(Reach::UnknownTimes);
        let counted = match (keyword(header), &header.words[1..]) {
            // An endless loop only starts its server again.
            ("while", _)
                if body
                    .first()
                    .is_some_and(|test| ["true", ":"].contains(&keyword(test))) =>
            {
                return self.run(body, context);
            }
            ("while", _) => return self.run_conditional(body, of_unknown_length),
            ("for", [header]) if header.starts_with('(') => {
                loops::counted(header, &mut self.variables)
            }
            ("for", [name, list @ ..]) => {
                let values = self.expand(list.get(1..).unwrap_or_default(), Unset::Stays);
                Some((name.clone(), values))
            }
            _ => None,
        };
        let Some((name, values)) = counted else {
            return self.run(body, of_unknown_length);
        };
        for value in values {
            let is_known = !value.starts_with('$');
            self.variables.set(&name, vec![value]);
            self.run(body, if is_known { context } else { of_unknown_length })?;
            if self.has_met_break {
                break;
            }
        }
        Ok(())
    }

    /// What follows an `if`, an `elif` or a `while`, whose body counts once.
    fn run_conditional(&mut self, statements: &[Statement], context: Context) -> Result<()> {
        let (condition, rest) = split_before(statements, &["then", "do"]);
        let (body, otherwise) = split_before(rest, &["elif", "else"]);
        self.run(condition, context)?;
        let holds = self.status;
        if let Some(context) = context.when(holds) {
            self.run(body, context)?;
        }
        match (
            otherwise.split_first(),
            context.when(holds.map(|holds| !holds)),
        ) {
            (Some((first, rest)), Some(context))
                if keyword(first) == "elif" && context.depth < MAX_NESTING =>
            {
                self.run_conditional(
                    rest,
                    Context {
                        depth: context.depth + 1,
                        ..context
                    },
                )
            }
            (Some((_, rest)), Some(context)) => self.run(rest, context),
            _ => Ok(()),
        }
    }

    fn run_simple(&mut self, statement: &Statement, context: Context) -> Result<()> {
        let is_declaration = DECLARATIONS.contains(&keyword(statement));
        let num_assignments = statement
            .words
            .iter()
            .take_while(|word| assignment(word).is_some())
            .count();
        self.follows_a_test = false;
        self.spend(statement.words.iter().chain([&statement.comment]));
        if is_declaration || num_assignments == statement.words.len() {
            for (name, value, is_appended) in
                statement.words.iter().filter_map(|word| assignment(word))
            {
                self.assign(name, value, is_appended, context)?;
                if keyword(statement) == "export" && changes_speed(name) {
                    self.exported.insert(name.into());
                }
            }
            self.status = Some(true);
            return Ok(());
        }
        let (assignments, words) = statement.words.split_at(num_assignments);
        self.status = condition::succeeds(&self.expand(words, Unset::IsEmpty));
        self.follows_a_test =
            ["[", "[[", "test"].contains(&keyword(statement)) || self.status.is_some();
        let words = self.expand(words, Unset::Stays);
        let Some((program, arguments)) = words.split_first() else {
            return Ok(());
        };
        if MENTIONERS.contains(&program.as_str()) {
            return Ok(());
        }
        if let Some(body) = self.functions.get(program).cloned() {
            let callers = self.variables.get("@").cloned().unwrap_or_default();
            self.spend(&callers);
            self.variables.set_arguments(arguments);
            self.run(&body, context)?;
            self.variables.set_arguments(&callers);
            return Ok(());
        }
        let nested = match program.as_str() {
            "eval" => Some(arguments.join(" ")),
            _ => arguments
                .iter()
                .find(|word| (self.is_script)(word))
                .cloned(),
        };
        if let Some(script) = nested {
            let mut statements = lexer::statements(&script)?;
            for inner in &mut statements {
                inner.line = statement.line;
            }
            let outer = self.wrappers.len();
            self.wrappers
                .extend(words.into_iter().take_while(|word| *word != script));
            self.run(&statements, context)?;
            self.wrappers.truncate(outer);
            return Ok(());
        }
        let own = assignments
            .iter()
            .filter_map(|word| Some(assignment(word)?.0.to_owned()));
        let command = Command {
            words,
            wrappers: self.wrappers.clone(),
            reach: context.reach,
            environment: own.chain(self.exported.clone()).collect(),
            line: statement.line,
            comment: statement.comment.clone(),
        };
        self.spend(command.wrappers.iter().chain(&command.environment));
        self.commands.push(command);
        Ok(())
    }

    fn assign(
        &mut self,
        name: &str,
        value: &str,
        is_appended: bool,
        context: Context,
    ) -> Result<()> {
        let mut values = match self.variables.get(name) {
            Some(values) if is_appended => values.clone(),
            _ => Vec::new(),
        };
        let elements = value
            .strip_prefix('(')
            .and_then(|rest| rest.strip_suffix(')'));
        let unknown = format!("${name}");
        match (elements, context.reach) {
            (Some(elements), Reach::Certain) => {
                for line in lexer::statements(elements)? {
                    values.extend(self.expand(&line.words, Unset::Stays));
                }
            }
            (None, Reach::Certain) => {
                values = vec![values.concat() + &self.variables.expand_whole(value)]
            }
            (None, _) if is_appended => values = vec![format!("{} {unknown}", values.concat())],
            _ => values.push(unknown),
        }
        self.spend(&values);
        self.variables.set(name, values);
        Ok(())
    }

    fn expand(&mut self, words: &[String], unset: Unset) -> Vec<String> {
        let mut fields = Vec::new();
        for word in words {
            if self.bytes_left == 0 {
                break;
            }
            let expanded = self.variables.expand(word, unset);
            self.spend(&expanded);
            fields.extend(expanded);
        }
        fields
    }

    fn spend<'a>(&mut self, texts: impl IntoIterator<Item = &'a String>) {
        let sizes = texts
            .into_iter()
            .map(|text| text.len() + size_of::<String>());
        self.bytes_left = self.bytes_left.saturating_sub(sizes.sum());
    }
}

fn keyword(statement: &Statement) -> &str {
    &statement.words[0]
}

/// The statements of the block that `statements` begin with, or 1 for a simple one.
fn block_length(statements: &[Statement]) -> usize {
    let mut open = 0;
    for (index, statement) in statements.iter().enumerate() {
        match keyword(statement) {
            "function" if index == 0 => continue,
            word if OPENERS.contains(&word) => open += 1,
            word if CLOSERS.contains(&word) => open -= 1,
            _ => {}
        }
        if open <= 0 {
            return index + 1;
        }
    }
    statements.len()
}

/// Before the first of `keywords` that is in no inner block.
fn split_before<'a>(
    statements: &'a [Statement],
    keywords: &[&str],
) -> (&'a [Statement], &'a [Statement]) {
    let mut index = 0;
    while index < statements.len() && !keywords.contains(&keyword(&statements[index])) {
        index += block_length(&statements[index..]);
    }
    statements.split_at(index)
}

/// The name and the value of `NAME=value`, and whether it is `NAME+=value`.
fn assignment(word: &str) -> Option<(&str, &str, bool)> {
    let (target, value) = word.split_once('=')?;
    let name = target.trim_end_matches('+');
    let is_name = !name.is_empty() && name.chars().all(is_in_name);
    is_name.then_some((name, value, name != target))
}
