@id("person")
permit (principal is Person, action, resource);

@id("read-the-project")
permit (principal is Agent, action == Action::"read", resource)
when { ["project", "rules", "protected", "none"].contains(resource.place) };

@id("write-the-project")
permit (principal is Agent, action == Action::"write", resource)
when { ["project", "none"].contains(resource.place) };

@id("change-the-house-rules")
permit (principal is Agent, action == Action::"write", resource)
when { resource.place == "rules" && (context.approved || context.operation == "commit") };

@id("download")
permit (principal is Agent, action == Action::"network", resource)
unless { resource.place == "private" };

@id("within-an-allowance")
permit (
    principal is Agent,
    action in [Action::"train", Action::"exec", Action::"spend", Action::"publish"],
    resource
)
when { context.allowance };

@id("stop-anothers-run")
permit (principal is Agent, action == Action::"write", resource)
when { context.approved && context.operation == "run.stop" };

@id("with-approval")
permit (
    principal is Agent,
    action in [
        Action::"train", Action::"exec", Action::"spend", Action::"publish",
        Action::"read", Action::"network", Action::"secret"
    ],
    resource
)
when { context.approved };
