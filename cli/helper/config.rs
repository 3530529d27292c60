//! `multirail config`: each setting, its value, and where that came from, and how a job would be tuned.

use anyhow::{Result, ensure};
use multirail::config::{Note, Origin, Report, Setting};
use multirail::discovery::discover;
use multirail_cli::command::ConfigArgs;
use multirail_cli::environment::Environment;
use multirail_cli::terminal::{BAD, DOUBTFUL, FAINT, HEADING, Silent, escape, paint, print};

use crate::forecast::forecast;

/// A longer value pushes its own line's last column along, and no other's.
const VALUE_WIDTH: usize = 12;

struct Table<'a> {
    environment: &'a Environment,
    name_width: usize,
}

pub(crate) fn run(args: &ConfigArgs) -> Result<()> {
    let environment = Environment::of_a_job("/".as_ref());
    let report = Report::new(environment.variables());
    let names = report.variables.iter().map(|it| it.setting.name);
    let table = Table {
        environment: &environment,
        name_width: names.map(str::len).max().unwrap_or(0),
    };

    print(match report.instance.as_ref().map(|it| &it.instance_type) {
        Some(Some(name)) => format!("Platform: {}", escape(name)),
        Some(None) => "Platform: EC2, of an unknown instance type".into(),
        None => "Platform: none, so no instance type's defaults apply".into(),
    })?;
    table.heading("Setting")?;
    for variable in &report.variables {
        table.row(variable.setting.name, &variable.value, variable.origin)?;
        if args.verbose {
            explain(variable.setting)?;
        }
    }
    if !report.nccl_variables.is_empty() {
        table.heading("For NCCL")?;
    }
    for variable in &report.nccl_variables {
        table.row(variable.name, &variable.value, variable.origin)?;
    }

    let devices = report.config().ok().and_then(|it| discover(&it).ok());
    let tuning = forecast(&report, &devices.unwrap_or_default());
    if let Ok(tuning) = &tuning {
        let (sources, protocols) = (escape(&tuning.sources), &tuning.protocols);
        print(format_args!("\nTuning: {sources}.\n{protocols}."))?;
    }

    let notes = report.notes.iter().map(|note| match note {
        Note::Misspelt { .. } => format!("{} {note}", paint(DOUBTFUL, "warning:")),
        _ => format!("note: {note}"),
    });
    let fault = tuning.as_ref().ok().and_then(|it| it.fault.as_ref());
    let fault = fault.map(|fault| format!("{} {}", paint(DOUBTFUL, "warning:"), escape(fault)));
    let errors = report.variables.iter().filter_map(|it| it.error.as_ref());
    let errors = (errors.map(ToString::to_string)).chain(tuning.as_ref().err().cloned());
    let errors = errors.map(|error| format!("{} {error}", paint(BAD, "error:")));
    let remarks: Vec<_> = notes.chain(fault).chain(errors).collect();
    if !remarks.is_empty() {
        print(format_args!("\n{}", remarks.join("\n")))?;
    }
    let is_valid = report.config().is_ok() && tuning.is_ok();
    ensure!(is_valid, Silent("a value is not valid"));
    Ok(())
}

fn explain(setting: &Setting) -> Result<()> {
    let meaning = setting.meaning.replace('`', "");
    print(format_args!(
        "    {meaning}\n    Takes {}.",
        setting.allowed()
    ))
}

impl Table<'_> {
    fn align(&self, name: &str, value: &str, source: &str) -> String {
        format!(
            "{name:0$}  {1:VALUE_WIDTH$} {source}",
            self.name_width,
            escape(value)
        )
    }

    fn heading(&self, title: &str) -> Result<()> {
        print(format_args!(
            "\n{}",
            paint(HEADING, self.align(title, "Value", "From"))
        ))
    }

    fn row(&self, name: &str, value: &str, origin: Origin) -> Result<()> {
        let (style, source) = match (origin, self.environment.file_of(name)) {
            (Origin::User, Some(file)) => (HEADING, file.display().to_string()),
            (Origin::User, None) => (HEADING, "environment".into()),
            (Origin::Default, _) => (FAINT, origin.to_string()),
            _ => (anstyle::Style::new(), origin.to_string()),
        };
        let value = if value.is_empty() { "-" } else { value };
        print(paint(style, self.align(name, value, &source)))
    }
}
