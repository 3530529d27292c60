//! How records pair up into the stretches of time that a trace shows.

use multirail_core::rdma::{ConnectionName, Record, Step};

/// What takes time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// From its posting until it is done.
    Send,
    /// Likewise.
    Receive,
    /// From its arrival at the sender until its last buffer is taken.
    Advertisement,
    /// From when a rail takes it until it is acknowledged, or fails.
    Piece,
}

/// Names a span among those of one process that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Its connection.
    pub connection: ConnectionName,
    /// What it is.
    pub kind: Kind,
    number: u32,
    piece: u8,
}

/// What a record does to the spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Edge {
    /// It opens this one.
    Start(Span),
    /// It closes this one.
    End(Span),
    /// It closes all of its connection's.
    EndOfAll,
    /// Nothing.
    Mark,
}

impl Edge {
    /// That of `record`.
    pub fn of(record: &Record) -> Self {
        let span = |kind| Span {
            connection: record.connection,
            kind,
            number: record.number,
            piece: record.piece,
        };
        match record.step {
            Step::SendStarted => Self::Start(span(Kind::Send)),
            Step::SendDone => Self::End(span(Kind::Send)),
            Step::ReceiveStarted => Self::Start(span(Kind::Receive)),
            Step::ReceiveDone => Self::End(span(Kind::Receive)),
            Step::AdvertArrived => Self::Start(span(Kind::Advertisement)),
            Step::AdvertUsed => Self::End(span(Kind::Advertisement)),
            Step::PieceStarted => Self::Start(span(Kind::Piece)),
            Step::PieceDone | Step::PieceFailed => Self::End(span(Kind::Piece)),
            Step::Failed | Step::Closed => Self::EndOfAll,
            _ => Self::Mark,
        }
    }
}

/// What a trace calls the span that `record` starts, or else the moment itself. There are few.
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
