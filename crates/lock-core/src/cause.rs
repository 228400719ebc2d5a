use std::{any::Any, error::Error, fmt, iter::successors, ops::Deref, sync::Arc};

type AnyError = dyn Error + Send + Sync;

/// What lies behind a [`LockError`](crate::LockError): a backend's own error, or some text.
///
/// Any error or string converts into one. Clones share it, so that one failure can answer a whole
/// batch of callers. It displays the error's whole chain, each part once.
#[derive(Clone)]
pub struct Cause(Arc<Details>);

#[derive(Clone)]
struct Details {
    error: Arc<AnyError>,
    /// It was made from a string, and so has no type to downcast to.
    is_text: bool,
    context: String,
    /// `None` leaves that to the kind of error.
    is_transient: Option<bool>,
}

impl Cause {
    /// Puts `context`, such as a path, before the message.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.context = format!("{context}: {}", details.context);
        self
    }

    /// Says that trying again cannot help; see [`is_transient`](crate::LockError::is_transient).
    #[must_use]
    pub fn permanent(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_transient = Some(false);
        self
    }

    /// Says that it can pass by itself, though it is of a kind that usually lasts.
    #[must_use]
    pub fn transient(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_transient = Some(true);
        self
    }

    pub(crate) fn is_transient(&self) -> Option<bool> {
        self.0.is_transient
    }

    pub(crate) fn backend_error(&self) -> Option<&AnyError> {
        (!self.0.is_text).then_some(&**self)
    }
}

impl<E: Into<Box<AnyError>> + 'static> From<E> for Cause {
    #[cold]
    fn from(error: E) -> Self {
        let given: &dyn Any = &error;
        Self(Arc::new(Details {
            is_text: given.is::<&str>() || given.is::<String>(),
            error: error.into().into(),
            context: String::new(),
            is_transient: None,
        }))
    }
}

impl Deref for Cause {
    type Target = AnyError;

    fn deref(&self) -> &AnyError {
        &*self.0.error
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut message = self.0.error.to_string();
        // Some errors, sqlx's among them, already quote their source.
        for source in successors(self.0.error.source(), |&error| error.source()) {
            let source = source.to_string();
            if !message.contains(&source) {
                message = format!("{message}: {source}");
            }
        }
        write!(f, "{}{message}", self.0.context)
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.0.context, self.0.error)
    }
}
