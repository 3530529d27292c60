//! How records pair up into the stretches of time that a trace shows.

use multirail_core::rdma::{ConnectionName, Record, Step};

/// What a span stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A send, from its posting until it is done.
    Send,
    /// A receive, from its posting until it is done.
    Receive,
    /// An advertisement, from its arrival at the sender until its last buffer is taken.
    Advertisement,
    /// A stripe, from when a rail takes it until it is acknowledged, or fails.
    Stripe,
}

/// Names a span among those of one process that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Its connection.
    pub connection: ConnectionName,
    /// What it is.
    pub kind: Kind,
    number: u32,
    stripe: u8,
}

/// What a record does to the spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Edge {
    /// It opens this span.
    Start(Span),
    /// It closes this span.
    End(Span),
    /// It closes every span of its connection.
    EndOfAll,
    /// It opens and closes nothing, and only marks a moment.
    Mark,
}

impl Edge {
    /// What `record` does to the spans.
    pub fn of(record: &Record) -> Self {
        let span = |kind| Span {
            connection: record.connection,
            kind,
            number: record.number,
            stripe: record.piece,
        };
        match record.step {
            Step::SendStarted => Self::Start(span(Kind::Send)),
            Step::SendDone => Self::End(span(Kind::Send)),
            Step::ReceiveStarted => Self::Start(span(Kind::Receive)),
            Step::ReceiveDone => Self::End(span(Kind::Receive)),
            Step::AdvertArrived => Self::Start(span(Kind::Advertisement)),
            Step::AdvertUsed => Self::End(span(Kind::Advertisement)),
            Step::PieceStarted => Self::Start(span(Kind::Stripe)),
            Step::PieceDone | Step::PieceFailed => Self::End(span(Kind::Stripe)),
            Step::Failed | Step::Closed => Self::EndOfAll,
            _ => Self::Mark,
        }
    }
}

/// What a trace calls the span that `record` starts, or else the moment itself. There are few
/// distinct labels, so a caller may cache them.
pub fn label(record: &Record) -> String {
    let rail = record.rail;
    match record.step {
        Step::SendStarted => "send".into(),
        Step::SendDone => "send done".into(),
        Step::ReceiveStarted => "receive".into(),
        Step::ReceiveDone => "receive done".into(),
        Step::AdvertArrived => "advertisement".into(),
        Step::AdvertUsed => "advertisement used".into(),
        Step::PieceStarted => format!("piece on rail {rail}"),
        Step::PieceDone => format!("piece done on rail {rail}"),
        Step::PieceFailed => format!("piece failed on rail {rail}"),
        Step::PieceLanded => "piece landed".into(),
        Step::RailDown => format!("rail {rail} down"),
        step => format!("{step:?}").to_lowercase(),
    }
}
