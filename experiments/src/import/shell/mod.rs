//! The commands that a shell script would run if it were given no arguments and no environment. Nothing is run.
//!
//! What cannot be known, such as a program's output, stays in a word with its `$`. That is why this is no shell's own
//! parser, and it must also take what people paste: a prompt, a fence of Markdown, a `<placeholder>`.

mod arithmetic;
mod condition;
mod expansion;
mod lexer;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use self::expansion::{Unset, Variables, is_in_name};
use self::lexer::{Connector, MAX_NESTING, Statement};
use super::significance::changes_speed;
use crate::error::{Error, Result};

/// Loops and functions may run so many statements and give so many bytes of words, in all.
const MAX_STATEMENTS: usize = 1_000_000;
const MAX_BYTES: usize = 1 << 28;
const OPENERS: [&str; 6] = ["if", "while", "until", "for", "case", "{"];
const CLOSERS: [&str; 4] = ["fi", "done", "esac", "}"];
const DECLARATIONS: [&str; 5] = ["export", "local", "readonly", "declare", "typeset"];
/// They only mention the commands in their arguments.
const MENTIONERS: [&str; 6] = ["echo", "printf", "pkill", "pgrep", "grep", "which"];

pub(super) struct Command {
    pub(super) words: Vec<String>,
    /// The variables that are set for it, and those that are exported and change an engine's speed.
    pub(super) environment: Vec<String>,
    pub(super) line: usize,
    pub(super) comment: String,
}

/// A word that `is_script` is read as one too, as `bash -c` or `ssh` would.
pub(super) fn commands(script: &str, is_script: fn(&str) -> bool) -> Result<Vec<Command>> {
    // A space after a line's backslash is never meant.
    let lines = script.split('\n').map(str::trim_end);
    let lines = lines.map(|line| {
        if line.starts_with("```") {
            ""
        } else {
            line.strip_prefix("$ ").unwrap_or(line)
        }
    });
    let mut shell = Shell {
        is_script,
        variables: Variables::default(),
        exported: BTreeSet::new(),
        functions: HashMap::new(),
        commands: Vec::new(),
        status: None,
        follows_a_test: false,
        statements_left: MAX_STATEMENTS,
        bytes_left: MAX_BYTES,
    };
    shell.set_arguments(&[]);
    let outermost = Context {
        is_certain: true,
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
    /// Whether the statements are known to be reached.
    is_certain: bool,
    depth: usize,
}

impl Context {
    /// That of statements which are reached if `is_reached`. `None` if they are known not to be.
    fn when(self, is_reached: Option<bool>) -> Option<Self> {
        (is_reached != Some(false)).then_some(Self {
            is_certain: self.is_certain && is_reached.is_some(),
            ..self
        })
    }
}

struct Shell {
    is_script: fn(&str) -> bool,
    variables: Variables,
    exported: BTreeSet<String>,
    functions: HashMap<String, Rc<[Statement]>>,
    commands: Vec<Command>,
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
            ("if" | "elif" | "while", _) => self.run_conditional(body, context),
            ("until" | "case", _) => self.run(
                body,
                Context {
                    is_certain: false,
                    ..context
                },
            ),
            ("{", _) => self.run(body, context),
            ("for", [name, list @ ..]) => {
                let values = self.expand(list.get(1..).unwrap_or_default(), Unset::Stays);
                for value in values {
                    self.variables.set(name, vec![value]);
                    self.run(body, context)?;
                }
                Ok(())
            }
            ("function", [name]) => {
                self.functions.insert(name.clone(), body.into());
                Ok(())
            }
            ("do" | "then", _) => Ok(()),
            (word, _) if CLOSERS.contains(&word) => Ok(()),
            _ => self.run_simple(first, context),
        }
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
            self.set_arguments(arguments);
            return self.run(&body, context);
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
            return self.run(&statements, context);
        }
        let own = assignments
            .iter()
            .filter_map(|word| Some(assignment(word)?.0.to_owned()));
        self.commands.push(Command {
            words,
            environment: own.chain(self.exported.clone()).collect(),
            line: statement.line,
            comment: statement.comment.clone(),
        });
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
        if let Some(elements) = value
            .strip_prefix('(')
            .and_then(|rest| rest.strip_suffix(')'))
        {
            for line in lexer::statements(elements)? {
                values.extend(self.expand(&line.words, Unset::Stays));
            }
        } else {
            values = vec![values.concat() + &self.variables.expand_whole(value)];
        }
        if context.is_certain {
            self.variables.set(name, values);
        } else {
            self.variables.forget(name);
        }
        Ok(())
    }

    fn expand(&mut self, words: &[String], unset: Unset) -> Vec<String> {
        let mut fields = Vec::new();
        for word in words {
            if self.bytes_left == 0 {
                break;
            }
            let expanded = self.variables.expand(word, unset);
            let bytes: usize = expanded
                .iter()
                .map(|field| field.len() + size_of::<String>())
                .sum();
            self.bytes_left = self.bytes_left.saturating_sub(bytes);
            fields.extend(expanded);
        }
        fields
    }

    fn set_arguments(&mut self, arguments: &[String]) {
        self.variables.set("@", arguments.into());
        self.variables.set("*", vec![arguments.join(" ")]);
        self.variables.set("#", vec![arguments.len().to_string()]);
        for (number, argument) in (1..).zip(arguments) {
            self.variables
                .set(&format!("{number}"), vec![argument.clone()]);
        }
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
