//! Every command with its arguments, without the wording of their help.

use clap::{Arg, Command};

use super::assert_is_as_recorded;

fn describe(command: &Command, argument: &Arg) -> String {
    let mut facts = vec![argument.to_string()];
    facts.extend(argument.get_short().map(|short| format!("short -{short}")));
    facts.extend(argument.get_all_aliases().map(|aliases| format!("also {}", aliases.join(" "))));
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        let choices: Vec<&str> = choices.iter().map(|choice| choice.get_name()).collect();
        facts.extend((!choices.is_empty()).then(|| format!("one of {}", choices.join(" "))));
        facts.extend(argument.get_value_delimiter().map(|sign| format!("split at {sign:?}")));
        facts.extend(default(argument).map(|value| format!("default {value}")));
    }
    facts.extend(argument.is_required_set().then(|| "required".to_owned()));
    let conflicts = command.get_arg_conflicts_with(argument);
    let conflicts: Vec<&str> = conflicts.iter().map(|other| other.get_id().as_str()).collect();
    facts.extend((!conflicts.is_empty()).then(|| format!("not with {}", conflicts.join(" "))));
    facts.join("; ")
}

/// A default that another source can replace is known only to the help.
fn default(argument: &Arg) -> Option<String> {
    let declared = argument.get_default_values().first().map(|value| value.display().to_string());
    declared.or_else(|| {
        let help = argument.get_help()?.to_string();
        Some(help.split_once("[default: ")?.1.trim_end_matches(']').to_owned())
    })
}

fn list(path: &str, command: &Command, lines: &mut Vec<String>) {
    lines.push(path.to_owned());
    let mut arguments: Vec<&Arg> = command.get_arguments().filter(|it| !it.is_hide_set()).collect();
    arguments.retain(|argument| argument.get_id() != "help");
    // The sort is stable, so positional arguments keep their order.
    arguments.sort_by_key(|argument| argument.get_long());
    lines.extend(arguments.iter().map(|argument| format!("  {}", describe(command, argument))));
    let mut inner: Vec<&Command> = command.get_subcommands().collect();
    inner.retain(|command| !command.is_hide_set() && command.get_name() != "help");
    inner.sort_by_key(|command| command.get_name());
    for command in inner {
        list(&format!("{path} {}", command.get_name()), command, lines);
    }
}

#[test]
fn the_flags_are_as_recorded() {
    let (mut command, mut lines) = (rowferry_cli::command(), Vec::new());
    command.build();
    list("rowferry", &command, &mut lines);
    assert_is_as_recorded("flags.txt", lines);
}
