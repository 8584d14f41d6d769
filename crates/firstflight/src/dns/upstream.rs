//! Lets a MinimaLT directory answer from DNS.

use firstflight_dns::{Problem, Resolver};
use firstflight_record::{Id, Target};
use minimalt::directory::{Lookup, Upstream};

/// Finds the records of a directory's names in DNS, so that their servers need not register.
///
/// DNS is not trusted: a record counts only if the id that the directory binds to the name signed it.
///
/// ```
/// use firstflight::{Identity, dns, minimalt::directory::{Directory, Names}};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (id, mock) = (Identity::generate().id(), dns::mock::MockServer::start("example.test").await?);
/// # let resolver = mock.resolver();
/// let names = Names::parse(&format!("echo.example.test {id}"))?;
/// let directory = Directory::bind(Identity::generate(), "127.0.0.1:0".parse()?, names)?
///     .with_upstream(dns::DnsUpstream::new(resolver));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct DnsUpstream(Resolver);

impl DnsUpstream {
    /// Asks `resolver`.
    pub fn new(resolver: Resolver) -> Self {
        Self(resolver)
    }
}

impl Upstream for DnsUpstream {
    fn look_up(&self, name: &str, id: Id) -> Lookup {
        let (resolver, target) = (self.0.clone(), format!("{id}@{name}").parse::<Target>());
        Box::pin(async move {
            let (records, problems) = match resolver.lookup(&target?).await {
                Ok(found) => (found.records().to_vec(), found.problems().to_vec()),
                Err(super::LookupError::NoAddress { problems, .. }) => (Vec::new(), problems),
                Err(error) => return Err(error.into()),
            };
            // An absence is an answer, and a resolver that failed is not.
            let failed =
                |problem: &Problem| matches!(problem, Problem::Failed { .. } | Problem::Unanswered);
            match problems.into_iter().find(failed) {
                Some(problem) if records.is_empty() => Err(problem.into()),
                _ => Ok(records),
            }
        })
    }
}
