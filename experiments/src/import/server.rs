//! The settings of one server, from its arguments.

use std::path::Path;

use toml::{Table, Value};
use twinfer_model::{Dtype, Preset, Quantization};
use twinfer_scheduler::Role;

use super::invocation::Invocation;
use super::significance::is_harmless;
use super::{drafts, implied, yaml};
use crate::error::{Error, Locate, Result};
use crate::input::{MAX_SETTINGS_MIB, hub, parse_value, read_text};
use crate::scenario::flags::{
    CommandLine, Engine, GivenFlag, Meaning, ValueKind, apply_flags, quantization_of,
};
use crate::scenario::launch::ASSUMED;
use crate::scenario::{Document, REVISION_KEY, check_engine_keys, check_key, in_section};

/// The flags that make a process a further node of another's server, if they are on or above 0.
const RANK_FLAGS: [&str; 4] = [
    "headless",
    "node_rank",
    "data_parallel_rank",
    "data_parallel_start_rank",
];

pub(super) struct ServerSettings {
    pub(super) line: Option<usize>,
    pub(super) copies: i64,
    pub(super) role: Role,
    pub(super) is_further_node: bool,
    /// By their dotted keys, with those of the engine under `engine`.
    pub(super) settings: Table,
    /// The same for those in its comment.
    pub(super) assumed: Table,
    pub(super) ignored: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl ServerSettings {
    /// A `--config` file is looked for in `folder`.
    pub(super) fn new(invocation: Invocation, folder: &Path) -> Result<Self> {
        let engine = invocation.engine;
        let mut server = Self {
            line: invocation.line,
            copies: invocation.copies,
            role: Role::Combined,
            is_further_node: false,
            settings: Table::new(),
            assumed: assumed_in(&invocation.comment)?,
            ignored: Vec::new(),
            warnings: Vec::new(),
        };
        let CommandLine {
            mut flags,
            positional,
        } = server.with_config(&invocation, folder)?;
        let mut document = Document::default();
        let model = server.take_model(&mut flags, positional, &invocation.arguments)?;
        if let Some(model) = &model {
            document.insert("model", "name", model.as_str());
        }
        let preset = match engine {
            Engine::Vllm => invocation.version.map_or(Preset::Vllm, Preset::of_vllm),
            Engine::Sglang => Preset::Sglang,
        };
        document.insert("engine", "preset", preset.to_string());

        join_objects(&mut flags);
        for flag in &flags {
            check_value(flag, engine)?;
        }
        let is_rank = |flag: &GivenFlag| {
            RANK_FLAGS.contains(&flag.name.as_str()) && flag.value != 0.into() && flag.is_on()
        };
        server.is_further_node = flags.iter().any(is_rank);
        if let Some(role) = invocation.role {
            implied::settle_role(&mut flags, role);
        }
        server.role = implied::role(&flags);
        let mut unread = drafts::take_unmodelled(&mut flags, engine, &model.unwrap_or_default());
        unread.extend(flags.extract_if(.., |flag| !has_modelled_word(flag, engine)));
        implied::add_flags(&mut flags, engine, server.role);
        unread.extend(
            apply_flags(&flags, engine, "engine", &mut document)?
                .into_iter()
                .cloned(),
        );
        for (key, value) in invocation.logged {
            document.insert("engine", &key, value);
        }
        server
            .warnings
            .extend(implied::finish(&flags, engine, &mut document));

        for flag in unread {
            server.ignore(&flag);
        }
        for name in invocation.variables {
            server.warnings.push(format!(
                "the variable {name} is not modelled, and may change the result"
            ));
        }
        server.settings = dotted(document.sections())?;
        Ok(server)
    }

    /// The arguments of a `--config` file come first, so the others win.
    fn with_config(&mut self, invocation: &Invocation, folder: &Path) -> Result<CommandLine> {
        let engine = invocation.engine;
        let mut line = CommandLine::new(invocation.arguments.clone(), engine);
        let Some(config) = line
            .flags
            .extract_if(.., |flag| flag.name == "config")
            .last()
        else {
            return Ok(line);
        };
        // A container may have it under another path.
        let given = Path::new(&config.text);
        let paths = [
            folder.join(given),
            given.into(),
            folder.join(given.file_name().unwrap_or_default()),
        ];
        let path = paths
            .iter()
            .find(|path| path.is_file())
            .unwrap_or(&paths[0]);
        let text =
            read_text(path, MAX_SETTINGS_MIB).at("put the file of --config beside the script")?;
        let arguments =
            yaml::config_arguments(&text, engine, &mut self.warnings).at(path.display())?;
        line.flags
            .splice(..0, CommandLine::new(arguments, engine).flags);
        Ok(line)
    }

    fn take_model(
        &mut self,
        flags: &mut Vec<GivenFlag>,
        mut positional: Vec<String>,
        arguments: &[String],
    ) -> Result<Option<String>> {
        let by_flag = flags
            .extract_if(.., |flag| flag.name == "model")
            .last()
            .map(|flag| flag.text);
        // A later word may be a further value of a flag that is not known.
        let leads = positional
            .first()
            .filter(|&first| Some(first) == arguments.first());
        let place = match (leads, &by_flag) {
            (Some(first), Some(_)) => (!is_unknown(first)).then_some(0),
            (Some(_), None) => Some(0),
            (None, Some(_)) => None,
            (None, None) => {
                let of_a_path = positional.iter().position(|word| word.contains('/'));
                of_a_path.or(positional.len().checked_sub(1))
            }
        };
        let by_place = place.map(|place| positional.remove(place));
        for word in positional {
            self.warnings.push(match word.starts_with('$') {
                true => format!("the value of {word} is not known, so any flags in it are left out; set it in the script"),
                false => "a word belongs to no flag, and is left out; look for a missing quote or a dash that is not two hyphens".into(),
            });
        }
        let model = by_place.or(by_flag);
        match &model {
            Some(name) if is_unknown(name) && !name.contains('/') => {
                return Err(not_known("the model", name));
            }
            Some(name) if is_unknown(name) => self
                .warnings
                .push("the model's path has a variable; write it out in model.name".into()),
            None => self
                .warnings
                .push("it names no model; set model.name".into()),
            _ => {}
        }
        Ok(model)
    }

    fn ignore(&mut self, flag: &GivenFlag) {
        let written = &flag.written;
        self.ignored.push(written.clone());
        if !is_harmless(flag) && !implied::says_what_is_modelled(flag) {
            self.warnings.push(format!(
                "{written} is not modelled as it is given, and may change the result"
            ));
        }
    }
}

/// Whether the shell has left a variable or a `<placeholder>` in it.
fn is_unknown(text: &str) -> bool {
    text.contains(['$', '<'])
}

fn not_known(what: &str, text: &str) -> Error {
    Error::malformed(format!(
        "{what} is given as `{text}`, whose value is not known, since nothing is run; write the value out, or set the variable above it"
    ))
}

fn check_value(flag: &GivenFlag, engine: Engine) -> Result<()> {
    let Some(known) = engine.flag(&flag.name) else {
        return Ok(());
    };
    let wanted = match known.meaning {
        Meaning::NotRead | Meaning::Connectors | Meaning::Value(REVISION_KEY, _) => return Ok(()),
        _ if is_unknown(&flag.text) => return Err(not_known(&flag.written, &flag.text)),
        Meaning::Value(_, ValueKind::Count) if flag.is_unlimited() => return Ok(()),
        Meaning::Joint if flag.name.contains("backend") => return Ok(()),
        Meaning::Value(_, ValueKind::Count) | Meaning::Joint | Meaning::GraphSizes
            if flag.largest_count().is_none() =>
        {
            "a whole number"
        }
        Meaning::Value(_, ValueKind::Number)
            if !flag.value.is_float() && !flag.value.is_integer() =>
        {
            "a number"
        }
        Meaning::Value(_, ValueKind::Word) if !flag.value.is_str() => "a name",
        // Earlier releases of vLLM take a level of compilation there.
        Meaning::Fields(_)
            if !flag.value.is_table()
                && !flag.value.is_integer()
                && !flag.text.starts_with("image=") =>
        {
            "a JSON object in single quotes"
        }
        _ => return Ok(()),
    };
    Err(Error::malformed(format!(
        "{} takes {wanted}, and is given `{}`",
        flag.written, flag.text
    )))
}

/// Whether twinfer has what a flag's value names.
fn has_modelled_word(flag: &GivenFlag, engine: Engine) -> bool {
    let Some(Meaning::Value(key, ValueKind::Word)) =
        engine.flag(&flag.name).map(|known| known.meaning)
    else {
        return true;
    };
    let word = flag.word();
    match key {
        "model.quantization" => {
            quantization_of(flag).is_none_or(|format| format.try_into::<Quantization>().is_ok())
        }
        REVISION_KEY => hub::is_revision(&flag.text) && !is_unknown(&flag.text),
        "engine.policy" => ["fcfs", "priority"].contains(&word.as_str()),
        "engine.eviction" => ["lru", "lfu"].contains(&word.as_str()),
        _ => word == "auto" || Value::from(word).try_into::<Dtype>().is_ok(),
    }
}

/// Leaves one flag for each JSON object. As in vLLM, its dotted flags are joined and take the place of a whole one, and
/// of several whole ones the last holds.
fn join_objects(flags: &mut Vec<GivenFlag>) {
    let is_dotted = |flag: &GivenFlag| flag.written.contains('.');
    let mut objects: Vec<GivenFlag> = Vec::new();
    for flag in flags.extract_if(.., |flag| flag.value.is_table()) {
        match objects.iter_mut().find(|other| other.name == flag.name) {
            None => objects.push(flag),
            Some(earlier) if !is_dotted(earlier) => *earlier = flag,
            Some(earlier) if is_dotted(&flag) => {
                earlier.text += &flag.text;
                if let (Value::Table(fields), Value::Table(more)) = (&mut earlier.value, flag.value)
                {
                    fields.extend(more);
                }
            }
            Some(_) => {}
        }
    }
    flags.extend(objects);
}

/// The settings that a printed command has in its comment.
fn assumed_in(comment: &str) -> Result<Table> {
    let (_, settings) = comment.split_once(ASSUMED).unwrap_or_default();
    let malformed = || {
        Error::malformed(format!(
            "what follows `{ASSUMED}` must be KEY=VALUE, as --set takes it"
        ))
    };
    let mut assumed = Table::new();
    for word in shlex::split(settings).ok_or_else(malformed)? {
        let (key, text) = word.split_once('=').ok_or_else(malformed)?;
        check_key(key)?;
        assumed.insert(key.into(), parse_value(text));
    }
    Ok(assumed)
}

fn dotted(sections: &Table) -> Result<Table> {
    let mut settings = Table::new();
    for (section, table) in sections {
        let table = table.as_table().cloned().unwrap_or_default();
        if section == "engine" {
            check_engine_keys(&table)?;
        }
        settings.extend(in_section(section, table));
    }
    Ok(settings)
}
