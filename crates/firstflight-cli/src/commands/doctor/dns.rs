//! Checks a target's name. If it gives no address to examine, that is reported as a problem.

use std::time::Duration;

use firstflight::{
    Candidate, Resolve, SystemResolver, Target,
    dns::{Found, Problem, Resolver},
};
use tokio::time::timeout;

use super::report::Report;
use crate::{exit::Failure, options::ResolverOptions, probe::Probe};

const PATIENCE: Duration = Duration::from_secs(4);
const CHECK_NAME: &str = "check the name's spelling, its A and AAAA records, and the resolver";

pub(super) async fn check(
    probe: &Probe,
    options: &ResolverOptions,
    report: &Report,
) -> Vec<Candidate> {
    let target = &probe.target;
    if let Some(address) = target.address() {
        report.ok("dns", "not needed for an IP address");
        return vec![Candidate::new(address, None)];
    }
    if !target.uses_dns_records() && !options.is_chosen() {
        return ask_for_addresses(&SystemResolver, target, report).await;
    }
    ask_for_records(options.resolver(), probe, report).await
}

async fn ask_for_records(
    resolver: Result<Resolver, Failure>,
    probe: &Probe,
    report: &Report,
) -> Vec<Candidate> {
    let resolver = match resolver {
        Ok(resolver) => resolver.with_timeout(PATIENCE),
        Err(failure) => {
            let text = failure.message.unwrap_or_default();
            report.problem("dns", text, "name a resolver with --resolver");
            return Vec::new();
        }
    };
    let roots = probe.roots.iter().cloned();
    let resolver = roots.fold(resolver, |resolver, roots| resolver.with_roots(roots));
    let diagnosis = resolver.diagnose(&probe.target).await;
    let (found, candidates) = (diagnosis.found(), diagnosis.found().candidates());
    for problem in diagnosis.problems() {
        match problem {
            Problem::SharedAddress { address, .. } if !offers_early_data(found, address) => {}
            Problem::Alias { .. } => report.warning("dns", problem, problem.advice()),
            Problem::NoAddresses { .. } if !candidates.is_empty() => {
                report.warning("dns", problem, problem.advice());
            }
            _ => report.problem("dns", problem, problem.advice()),
        }
    }
    match candidates.len() {
        0 => report.problem("dns", "there is no address to connect to", CHECK_NAME),
        count => report.ok(
            "dns",
            format_args!(
                "addresses: {count}, good records: {}",
                found.records().len()
            ),
        ),
    }
    let candidates = candidates.into_iter();
    candidates
        .map(|found| Candidate::new(found.address, found.record))
        .collect()
}

fn offers_early_data(found: &Found, address: &std::net::SocketAddr) -> bool {
    found.records().iter().any(|record| {
        record.addresses().contains(address) && record.section(bloom_quic::VERSION).is_some()
    })
}

async fn ask_for_addresses(
    resolver: &impl Resolve,
    target: &Target,
    report: &Report,
) -> Vec<Candidate> {
    let cause = match timeout(PATIENCE, resolver.resolve(target)).await {
        Ok(Ok(found)) if !found.is_empty() => {
            report.ok("dns", format_args!("addresses: {}", found.len()));
            return found;
        }
        Ok(Ok(_)) => "it has no address".to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the resolver did not answer in time".to_owned(),
    };
    let text = format!("cannot resolve {}: {cause}", target.host());
    report.problem("dns", text, CHECK_NAME);
    Vec::new()
}

#[cfg(test)]
mod tests {
    use std::io;

    use firstflight::{Identity, Resolving};

    use super::*;

    /// It gives this answer, or with `None` never answers.
    struct Fixed(fn() -> Option<io::Result<Vec<Candidate>>>);

    impl Resolve for Fixed {
        fn resolve<'a>(&'a self, _: &'a Target) -> Resolving<'a> {
            match self.0() {
                Some(answer) => Box::pin(std::future::ready(answer)),
                None => Box::pin(std::future::pending()),
            }
        }
    }

    fn target() -> Target {
        let id = Identity::from_seed(&[1; 32]).id();
        format!("{id}@api.example.test:1").parse().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn each_outcome_of_an_address_lookup_is_named() {
        let one = || Some(Ok(vec![Candidate::new(([127, 0, 0, 1], 1).into(), None)]));
        for (resolver, count, level, text) in [
            (Fixed(one), 1, "ok", "addresses: 1"),
            (
                Fixed(|| Some(Ok(Vec::new()))),
                0,
                "problem",
                "api.example.test: it has no address",
            ),
            (
                Fixed(|| Some(Err(io::Error::other("no such name")))),
                0,
                "problem",
                "no such name",
            ),
            (Fixed(|| None), 0, "problem", "did not answer in time"),
        ] {
            let report = Report::default();
            assert_eq!(
                ask_for_addresses(&resolver, &target(), &report).await.len(),
                count
            );
            report.assert_only(level, "dns", text);
        }
    }

    #[tokio::test]
    async fn a_machine_with_no_resolver_is_told_to_name_one() {
        let probe = Probe {
            target: target(),
            roots: None,
            identity: None,
            alpn: String::new(),
        };
        let (report, none) = (
            Report::default(),
            Err(Failure::usage("there is no resolver")),
        );
        assert!(ask_for_records(none, &probe, &report).await.is_empty());
        report.assert_only("problem", "dns", "there is no resolver");
        report.assert_only("problem", "dns", "--resolver");
    }
}
