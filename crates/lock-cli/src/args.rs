//! The command line, and its help.

use std::{ffi::OsString, time::Duration};

use clap::{Args, Parser};
use fenced_lock::backend::check_name;

use crate::{
    failure::{BUSY, Failure},
    location::LocationArgs,
};

const EXAMPLES: &str = "\
Examples:
  fenced-lock run --dir /var/lib/backup/locks nightly -- ./backup.sh
  fenced-lock run --postgres postgres://app@db/app --once-per 1h digest -- ./send-digest
  fenced-lock status --dir /var/lib/backup/locks nightly

`fenced-lock run --help` has the flags and the exit statuses.";

const RUN_HELP: &str = "\
A TIME is a number of seconds, such as 0.5, or has units: 500ms, 30s, 10m, 1h30m, 1d.

The command gets FENCED_LOCK_NAME, and in FENCED_LOCK_FENCE a number that is higher than every
earlier exclusive holder's. It does not get a FENCED_LOCK_POSTGRES or _MYSQL that has a password.
It and all that it starts are killed if the lock is lost or fenced-lock is killed. What it leaves
running is ended before the lock is released.

Exit status: the command's, or
    0  --once-per: this period is already done     70  the lock was lost
    2  bad usage                                   71  the system refused a process or a pipe
   69  the backend failed, or cannot be used       75  the lock is busy (see -E)
  126  the command cannot be run                  127  the command was not found

Examples:
  Wait for the lock, then back up:
    fenced-lock run --dir /var/lib/backup/locks nightly -- ./backup.sh
  Give up after ten minutes, and pass the fence on:
    fenced-lock run --dir ~/.locks -w 10m deploy -- sh -c './deploy --fence $FENCED_LOCK_FENCE'
  From cron on every host, to run on one of them each hour:
    FENCED_LOCK_POSTGRES=postgres://app:secret@db/app?sslmode=verify-full
    */10 * * * * fenced-lock run --once-per 1h digest -- /usr/local/bin/send-digest
  A name that starts with a dash:
    fenced-lock run --dir ~/.locks -- -name -- ./job";

const STATUS_HELP: &str = "\
It prints a line for each holder, or `free`. It takes no lock, and changes nothing.

Exit status: 0 whether held or free, 2 for bad usage, 69 if the backend cannot tell.

Examples:
  fenced-lock status --dir /var/lib/backup/locks nightly
  fenced-lock status --postgres postgres://app@db/app --json digest | jq '.holders[].host'
  fenced-lock status --dir ~/.locks -- -name";

/// Run a command under a named lock, on one machine or across a fleet
#[derive(Parser)]
#[command(name = "fenced-lock", version, after_help = EXAMPLES, arg_required_else_help = false)]
pub(crate) enum Action {
    /// Take a lock, run a command, and release the lock
    #[command(after_help = RUN_HELP)]
    #[command(override_usage = "fenced-lock run [OPTIONS] <NAME> -- <COMMAND>...")]
    Run(RunArgs),
    /// Say who holds a lock
    #[command(after_help = STATUS_HELP)]
    Status(StatusArgs),
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// The lock: any text of up to 4096 bytes
    name: Option<OsString>,
    /// The program and its arguments; no shell is involved
    #[arg(last = true)]
    command: Vec<OsString>,
    /// Do not wait if the lock is busy
    #[arg(short, long, alias = "nb")]
    nonblock: bool,
    /// Wait at most this long [default: for ever]
    #[arg(short, long, alias = "timeout", value_name = "TIME", value_parser = time)]
    wait: Option<Duration>,
    /// The default, which flock(1) lets one say
    #[arg(
        short = 'x',
        short_alias = 'e',
        long,
        hide = true,
        conflicts_with = "shared"
    )]
    exclusive: bool,
    /// Share the lock with other -s commands; not on MySQL
    #[arg(short, long)]
    pub(crate) shared: bool,
    /// The exit status when the lock is busy; 0 also silences the message
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = BUSY)]
    pub(crate) conflict_exit_code: u8,
    /// Run only if no run has succeeded in this period, counted from 1970 in UTC.
    /// A busy lock is passed over in silence, unless -w says to wait
    #[arg(long, value_name = "TIME", value_parser = period, conflicts_with = "shared")]
    #[arg(verbatim_doc_comment)]
    pub(crate) once_per: Option<Duration>,
    /// How long a server keeps the lock if this host goes silent [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(crate) session_timeout: Option<Duration>,
    #[command(flatten)]
    pub(crate) location: LocationArgs,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// The lock
    pub(crate) name: String,
    /// Print one JSON object: {"name": .., "free": .., "holders": [..]}
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) location: LocationArgs,
}

/// What `run` is to run, and under which name.
pub(crate) struct Task<'a> {
    pub(crate) name: &'a str,
    pub(crate) program: &'a OsString,
    pub(crate) arguments: &'a [OsString],
}

impl Action {
    /// Exits if all that is asked for is help or the version.
    pub(crate) fn from_command_line() -> Result<Self, Failure> {
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            // clap goes on to give tips and the usage, over several lines.
            let text = error.to_string();
            let ends = ["\n\n  tip:", "\n\nUsage:", "\n\nFor more"].map(|end| text.find(end));
            let cause = &text[..ends.into_iter().flatten().min().unwrap_or(text.len())];
            let words: Vec<_> = cause.split_whitespace().skip(1).collect();
            let cause = words.join(" ");
            let is_stray = cause.starts_with("unexpected argument '") && !cause.contains("'-");
            let hint = if is_stray && text.contains("fenced-lock run") {
                "put -- before the command"
            } else {
                "see --help"
            };
            Failure::usage(format_args!("{cause}; {hint}"))
        })
    }
}

impl RunArgs {
    pub(crate) fn task(&self) -> Result<Task<'_>, Failure> {
        let (name, program, arguments) = match (&self.name, &self.command[..]) {
            (Some(name), [program, arguments @ ..]) => (name, program, arguments),
            // A name that looks like a flag has a `--` before it as well.
            (None, [name, dashes, program, arguments @ ..]) if dashes == "--" => {
                (name, program, arguments)
            }
            _ => return Err(Failure::usage("run needs NAME -- COMMAND; see --help")),
        };
        let not_text = || Failure::usage(format_args!("the name {name:?} is not UTF-8"));
        let name = name.to_str().ok_or_else(not_text)?;
        check_name(name)?;
        Ok(Task {
            name,
            program,
            arguments,
        })
    }

    /// How long to wait for the lock, if there is a limit.
    pub(crate) fn patience(&self) -> Option<Duration> {
        match self.wait {
            _ if self.nonblock => Some(Duration::ZERO),
            // Long enough for others who only find the period done, and too short to be announced.
            None if self.once_per.is_some() => Some(Duration::from_millis(900)),
            wait => wait,
        }
    }
}

fn time(text: &str) -> Result<Duration, &'static str> {
    // humantime reads `5M` as months, and neither those nor its years follow the calendar.
    let mut units = text.split(|character: char| !character.is_alphabetic());
    if units.any(|unit| ["M", "mo", "y"].iter().any(|start| unit.starts_with(start))) {
        return Err("months and years have no fixed length; write m for minutes, or d for days");
    }
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.ok_or("expected a time such as 30, 0.5, 500ms, 10m or 1h")
}

fn period(text: &str) -> Result<Duration, &'static str> {
    let period = Some(time(text)?).filter(|period| !period.is_zero());
    period.ok_or("a period must last some time")
}
