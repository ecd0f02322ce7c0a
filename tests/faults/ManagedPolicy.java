import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses, all at once, the topic settings that various managed Kafkas refuse. */
public class ManagedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        Map<String, String> configs = request.configs();
        if (request.topic().startsWith("__")) return;
        if (request.topic().startsWith("strict.") && configs.containsKey("message.timestamp.type"))
            throw new PolicyViolationException("message.timestamp.type cannot be set");
        if (configs.containsKey("segment.ms")
                || configs.containsKey("min.cleanable.dirty.ratio")
                || "-1".equals(configs.get("retention.ms")))
            throw new PolicyViolationException("Not allowed in this plan");
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
