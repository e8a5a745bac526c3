@id("agents-never-change-the-rules")
forbid (principal is Agent, action == Action::"govern", resource);

@id("agents-never-touch-the-state")
forbid (principal is Agent, action, resource)
when { resource.place == "state" };

@id("a-copy-is-applied-only-with-approval")
forbid (principal is Agent, action == Action::"write", resource)
when { context.operation == "code.apply" && !context.approved };
