"""Who may do what: identities, the policy, approvals and allowances."""
