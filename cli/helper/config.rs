//! `multirail config`: each setting, its value, and where that came from, and how a job would be tuned.

use anyhow::{Result, ensure};
use multirail::config::{Note, Origin, Report, Setting};
use multirail::discovery::discover;
use multirail_cli::command::ConfigArgs;
use multirail_cli::environment::Environment;
use multirail_cli::survey::Forecast;
use multirail_cli::terminal::{
    BAD, DOUBTFUL, FAINT, HEADING, Silent, escape, paint, print, print_json,
};
use serde_json::{Value, json};

use crate::forecast::forecast;

/// A longer value pushes its own line's last column along, and no other's.
const VALUE_WIDTH: usize = 12;

struct Table<'a> {
    environment: &'a Environment,
    name_width: usize,
}

/// What there is to say beside the values.
struct Remarks {
    tuning: Option<Forecast>,
    notes: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub(crate) fn run(args: &ConfigArgs) -> Result<()> {
    let environment = Environment::of_a_job("/".as_ref());
    let report = Report::new(environment.variables());
    let remarks = Remarks::on(&report);
    if args.json {
        print_json(format_args!(
            "{:#}",
            describe(&report, &environment, &remarks)
        ))?;
    } else {
        print_values(&report, &environment, args.verbose)?;
        remarks.print()?;
    }
    ensure!(remarks.errors.is_empty(), Silent("a value is not valid"));
    Ok(())
}

/// Scripts rely on these names: add, but never rename.
fn describe(report: &Report, environment: &Environment, remarks: &Remarks) -> Value {
    let row = |name: &str, value: &str, origin| {
        let file = environment.file_of(name).filter(|_| origin == Origin::User);
        let source = match origin {
            _ if file.is_some() => "file".into(),
            Origin::User => "environment".into(),
            _ => origin.to_string(),
        };
        let value = Some(value).filter(|it| !it.is_empty());
        let file = file.map(|it| it.to_string_lossy());
        (
            name.to_owned(),
            json!({"value": value, "from": source, "file": file}),
        )
    };
    let settings = (report.variables.iter()).map(|it| row(it.setting.name, &it.value, it.origin));
    let nccls = (report.nccl_variables.iter()).map(|it| row(it.name, &it.value, it.origin));
    let tuning = remarks.tuning.as_ref();
    json!({
        "ok": remarks.errors.is_empty(),
        "ec2": report.instance.is_some(),
        "instance_type": report.instance.as_ref().map(|it| &it.instance_type),
        "settings": Value::from_iter(settings),
        "nccl_variables": Value::from_iter(nccls),
        "tuning": tuning.map(|it| &it.sources),
        "protocols": tuning.map(|it| &it.protocols),
        "notes": remarks.notes,
        "warnings": remarks.warnings,
        "errors": remarks.errors,
    })
}

fn print_values(report: &Report, environment: &Environment, is_verbose: bool) -> Result<()> {
    let names = report.variables.iter().map(|it| it.setting.name);
    let table = Table {
        environment,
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
        if is_verbose {
            explain(variable.setting)?;
        }
    }
    if !report.nccl_variables.is_empty() {
        table.heading("For NCCL")?;
    }
    for variable in &report.nccl_variables {
        table.row(variable.name, &variable.value, variable.origin)?;
    }
    Ok(())
}

impl Remarks {
    fn on(report: &Report) -> Self {
        let devices = report.config().ok().and_then(|it| discover(&it).ok());
        let tuning = forecast(report, &devices.unwrap_or_default());
        let notes = |are_misspelt: bool| {
            let notes = report.notes.iter();
            let notes = notes.filter(move |it| matches!(it, Note::Misspelt { .. }) == are_misspelt);
            notes.map(ToString::to_string)
        };
        let fault = tuning.as_ref().ok().and_then(|it| it.fault.clone());
        let errors = report.variables.iter().filter_map(|it| it.error.as_ref());
        let errors = (errors.map(ToString::to_string)).chain(tuning.as_ref().err().cloned());
        Self {
            notes: notes(false).collect(),
            warnings: notes(true).chain(fault).collect(),
            errors: errors.collect(),
            tuning: tuning.ok(),
        }
    }

    fn print(&self) -> Result<()> {
        if let Some(tuning) = &self.tuning {
            let (sources, protocols) = (escape(&tuning.sources), &tuning.protocols);
            print(format_args!("\nTuning: {sources}.\n{protocols}."))?;
        }
        let mut lines = Vec::new();
        for (label, remarks) in [
            ("note:".into(), &self.notes),
            (paint(DOUBTFUL, "warning:"), &self.warnings),
            (paint(BAD, "error:"), &self.errors),
        ] {
            lines.extend(remarks.iter().map(|it| format!("{label} {}", escape(it))));
        }
        match lines.is_empty() {
            true => Ok(()),
            false => print(format_args!("\n{}", lines.join("\n"))),
        }
    }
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
